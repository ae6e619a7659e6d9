# Builds with GRADPOOL_SANITIZER. With AddressSanitizer everything is built a second time for each
# change, so there compile time comes first: next to nothing is optimised, and headers are precompiled.

if(GRADPOOL_SANITIZER)
  add_compile_options(
    -fsanitize=${GRADPOOL_SANITIZER} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -pthread)
  add_link_options(-fsanitize=${GRADPOOL_SANITIZER})
  if(NOT GRADPOOL_SANITIZER MATCHES "address")
    add_compile_options(-O1)
  endif()
endif()

if(GRADPOOL_LIBFUZZER)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# The headers that each kind of target spends its time on.
set(gradpool_core_headers
  <algorithm> <deque> <functional> <map> <memory> <mutex> <set> <span> <thread> <variant> <vector>
  <absl/container/flat_hash_map.h> <absl/status/statusor.h> <absl/strings/str_format.h>
  <absl/time/time.h>)
set(gradpool_rpc_headers ${gradpool_core_headers} <grpcpp/grpcpp.h>
  <google/protobuf/generated_message_reflection.h> <google/protobuf/map_field_inl.h>)
set(gradpool_test_headers ${gradpool_core_headers} <filesystem> <fstream> <future> <random>
  <gmock/gmock.h> <gtest/gtest.h>)

# Targets share precompiled headers if they are of one kind. Clang alone allows their flags to differ.
function(gradpool_precompile target kind)
  set(owner gradpool_${kind}_headers)
  if(NOT TARGET ${owner})
    set(source ${PROJECT_BINARY_DIR}/generated/${owner}.cc)
    file(CONFIGURE OUTPUT ${source} CONTENT "")
    add_library(${owner} OBJECT ${source})
    target_precompile_headers(${owner} PRIVATE ${${owner}})
    target_link_libraries(${owner} PRIVATE gRPC::grpc++ protobuf::libprotobuf)
    if(kind STREQUAL "test")
      target_link_libraries(${owner} PRIVATE GTest::gmock)
    endif()
    # With a timestamp, ccache would never find it again.
    target_compile_options(${owner} PRIVATE "SHELL:-Xclang -fno-pch-timestamp")
  endif()
  target_precompile_headers(${target} REUSE_FROM ${owner})
  # A program would otherwise get -fPIE, which clang does not let differ.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
endfunction()

# Call it from the target's folder.
function(gradpool_shorten_sanitized_build target kind)
  if(NOT GRADPOOL_SANITIZER MATCHES "address" OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    return()
  endif()
  gradpool_precompile(${target} ${kind})
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_filename_component(path ${source} ABSOLUTE)
    if(NOT EXISTS ${path} OR path MATCHES "\\.pb\\.cc$")
      continue()
    endif()
    # Unoptimised, code that rests on these libraries is a hundred times slower.
    file(STRINGS ${path} is_hot REGEX "^#include [<\"](hwy/|Eigen/|xxhash)")
    if(is_hot)
      set_source_files_properties(${source} PROPERTIES COMPILE_FLAGS -O1 SKIP_PRECOMPILE_HEADERS ON)
    elseif(path MATCHES "\\.c$")
      set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()
