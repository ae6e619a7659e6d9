gradpool_library(wire gradpool::spec gradpool::service_proto gRPC::grpc++ OpenSSL::SSL)
gradpool_optimize_lightly(gradpool_wire)
