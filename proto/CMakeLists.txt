gradpool_proto(tensor_proto gradpool/v1/tensor.proto)

if(GRADPOOL_BUILD_AUTODIFF)
  gradpool_proto(graph_proto gradpool/v1/graph.proto)
  target_link_libraries(gradpool_graph_proto PUBLIC gradpool::tensor_proto)
endif()
