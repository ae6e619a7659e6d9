gradpool_library(wire gradpool::spec gradpool::service_proto gRPC::grpc++ OpenSSL::SSL)
gradpool_optimize_lightly(gradpool_wire)
# These run for each element, or for each of a call's hundreds of tensors.
set_source_files_properties(frames/codecs.cc frames/payload_reader.cc frames/payload_writer.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
