gradpool_library(server gradpool::model gradpool::wire gRPC::grpc++_reflection)
gradpool_optimize_lightly(gradpool_server)
