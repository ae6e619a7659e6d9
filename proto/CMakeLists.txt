gradpool_proto(tensor_proto gradpool/v1/tensor.proto)

if(GRADPOOL_BUILD_AUTODIFF)
  gradpool_proto(graph_proto gradpool/v1/graph.proto)
  target_link_libraries(gradpool_graph_proto PUBLIC gradpool::tensor_proto)
endif()

gradpool_proto(service_proto
  gradpool/v1/data.proto gradpool/v1/spec.proto gradpool/v1/calls.proto gradpool/v1/service.proto)
target_link_libraries(gradpool_service_proto PUBLIC gradpool::tensor_proto)
gradpool_optimize_lightly(gradpool_service_proto)

gradpool_proto(cluster_proto gradpool/v1/cluster.proto gradpool/v1/etcd.proto)
target_link_libraries(gradpool_cluster_proto PUBLIC gradpool::service_proto)
gradpool_optimize_lightly(gradpool_cluster_proto)
