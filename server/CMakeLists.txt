find_package(prometheus-cpp CONFIG REQUIRED)

gradpool_library(server gradpool::checkpoint gradpool::wire gradpool::cluster_proto)
target_link_libraries(gradpool_server PRIVATE prometheus-cpp::pull)
gradpool_optimize_lightly(gradpool_server)
