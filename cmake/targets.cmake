# Helpers that give every target the same flags. A folder's sources are all its .cc files.

function(gradpool_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition
    $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>
    # g++ 12 reports these inside the standard library and Abseil, for correct code.
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict -Wno-maybe-uninitialized>
    $<$<BOOL:${GRADPOOL_WERROR}>:-Werror>)
endfunction()

# A library is gradpool::NAME both here and once it is installed.
function(gradpool_add_library name)
  add_library(gradpool_${name} STATIC ${ARGN})
  add_library(gradpool::${name} ALIAS gradpool_${name})
  set_target_properties(gradpool_${name} PROPERTIES EXPORT_NAME ${name})
  set_property(GLOBAL APPEND PROPERTY GRADPOOL_LIBRARIES gradpool_${name})
  if(name MATCHES "^(wire|server|client|.*_proto)$")
    gradpool_shorten_sanitized_build(gradpool_${name} rpc)
  else()
    gradpool_shorten_sanitized_build(gradpool_${name} core)
  endif()
endfunction()

# gradpool_library(NAME [DEPS...]) builds this folder and those below it as gradpool::NAME.
function(gradpool_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  gradpool_add_library(${name} ${sources})
  gradpool_configure(gradpool_${name})
  target_compile_features(gradpool_${name} PUBLIC cxx_std_20)
  target_include_directories(gradpool_${name} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(gradpool_${name} PUBLIC ${ARGN})
endfunction()

# For code that only steers, and touches no element itself: more would cost only compile time.
function(gradpool_optimize_lightly target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

# gradpool_program(NAME SOURCES ... DEPS ...) builds bin/NAME.
function(gradpool_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  gradpool_configure(${name})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS})
  if("GTest::gmock" IN_LIST ARG_DEPS)
    gradpool_shorten_sanitized_build(${name} test)
  endif()
endfunction()

# gradpool_proto(NAME FILE) generates the messages of proto/FILE as gradpool::NAME.
function(gradpool_proto name file)
  set(root ${PROJECT_SOURCE_DIR}/proto)
  set(out ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${out})
  set(sources)
  foreach(proto ${file} ${ARGN})
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${out}/${proto})
    add_custom_command(OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc --proto_path=${root} --cpp_out=${out} ${root}/${proto}
      DEPENDS ${root}/${proto} VERBATIM)
    list(APPEND sources ${stem}.cc)
  endforeach()
  gradpool_add_library(${name} ${sources})
  target_include_directories(gradpool_${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
  target_link_libraries(gradpool_${name} PUBLIC protobuf::libprotobuf)
endfunction()
