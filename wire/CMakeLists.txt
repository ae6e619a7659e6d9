gradpool_library(wire gradpool::spec gradpool::service_proto gRPC::grpc++)
gradpool_optimize_lightly(gradpool_wire)
