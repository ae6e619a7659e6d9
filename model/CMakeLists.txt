gradpool_library(model gradpool::accumulator gradpool::spec)
