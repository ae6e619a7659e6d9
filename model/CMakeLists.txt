gradpool_library(model gradpool::accumulator gradpool::spec)
target_link_libraries(gradpool_model PRIVATE hwy::hwy)
