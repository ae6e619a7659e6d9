gradpool_library(client gradpool::wire)
gradpool_optimize_lightly(gradpool_client)
