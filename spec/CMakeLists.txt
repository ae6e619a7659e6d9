gradpool_library(spec gradpool::tensor)
