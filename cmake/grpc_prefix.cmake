# Abseil and protobuf must be those that gRPC was built with. An active conda environment may offer
# others, as PyTorch's does, and a mixture links but crashes. So gRPC's own prefix goes first.
find_program(GRADPOOL_GRPC_PLUGIN grpc_cpp_plugin)
if(GRADPOOL_GRPC_PLUGIN)
  file(REAL_PATH ${GRADPOOL_GRPC_PLUGIN} gradpool_plugin)
  get_filename_component(gradpool_grpc_prefix ${gradpool_plugin}/../.. ABSOLUTE)
  list(PREPEND CMAKE_PREFIX_PATH ${gradpool_grpc_prefix})
  if(EXISTS ${gradpool_grpc_prefix}/bin/protoc)
    set(gradpool_beside_grpc PATHS ${gradpool_grpc_prefix} NO_DEFAULT_PATH)
  endif()
endif()
