# Abseil and protobuf must be those that gRPC was built with. An active conda environment may offer
# others, as PyTorch's does, and a mixture links but crashes. So gRPC's own prefix goes first.
find_program(GRADPOOL_GRPC_PLUGIN grpc_cpp_plugin)
if(GRADPOOL_GRPC_PLUGIN)
  file(REAL_PATH ${GRADPOOL_GRPC_PLUGIN} plugin)
  get_filename_component(grpc_prefix ${plugin}/../.. ABSOLUTE)
  list(PREPEND CMAKE_PREFIX_PATH ${grpc_prefix})
  if(EXISTS ${grpc_prefix}/bin/protoc)
    set(only_beside_grpc PATHS ${grpc_prefix} NO_DEFAULT_PATH)
  endif()
endif()

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)

# Debian has no CONFIG package for protobuf, while from protobuf 22 the MODULE omits Abseil.
find_package(Protobuf CONFIG QUIET ${only_beside_grpc})
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
