gradpool_library(optimizer gradpool::model)
