gradpool_library(tensor gradpool::base)
target_link_libraries(gradpool_tensor PRIVATE hwy::hwy)
