find_package(cereal CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

gradpool_library(server gradpool::checkpoint gradpool::wire gradpool::cluster_proto)
target_link_libraries(gradpool_server PRIVATE prometheus-cpp::pull
  $<BUILD_INTERFACE:cereal::cereal> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
gradpool_optimize_lightly(gradpool_server)
