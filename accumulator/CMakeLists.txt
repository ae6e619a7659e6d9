gradpool_library(accumulator gradpool::tensor)
