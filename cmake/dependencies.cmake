# What the libraries link is also in gradpoolDependencies.cmake.in, for the installed package.
# That needs no library of headers alone, so those are linked as $<BUILD_INTERFACE:...>.
include(${CMAKE_CURRENT_LIST_DIR}/grpc_prefix.cmake)

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)

# Debian has no CONFIG package for protobuf, while from protobuf 22 the MODULE omits Abseil.
find_package(Protobuf CONFIG QUIET ${gradpool_beside_grpc})
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
