# Helpers that give every target the same flags. A folder's sources are all its .cc files.

function(gradpool_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition
    $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>
    # g++ 12 reports these inside the standard library and Abseil, for correct code.
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict -Wno-uninitialized -Wno-maybe-uninitialized>
    $<$<BOOL:${GRADPOOL_WERROR}>:-Werror>)
  gradpool_compile_in_batches(${target})
endfunction()

# Most of a file's compile time goes to the headers and templates of gRPC, Abseil and GoogleTest, which
# a batch of files pays for once. So a target's files must not share a name in an unnamed namespace.
function(gradpool_compile_in_batches target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${GRADPOOL_BATCH_SIZE})
  target_compile_options(${target} PRIVATE
    # A batch names its files by their whole paths, which would keep clones from sharing a ccache.
    -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=
    # g++ takes a batch's files for headers.
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    file(STRINGS ${source} is_vector_code REGEX "^#include [<\"](hwy/|xxhash)")
    if(NOT is_vector_code)
      continue()
    endif()
    # These libraries are configured by macros, and unoptimised they are a hundred times slower.
    set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    if(GRADPOOL_SANITIZER)
      set_source_files_properties(${source} PROPERTIES COMPILE_FLAGS -O1)
    endif()
  endforeach()
endfunction()

# A library is gradpool::NAME both here and once it is installed.
function(gradpool_add_library name)
  add_library(gradpool_${name} STATIC ${ARGN})
  add_library(gradpool::${name} ALIAS gradpool_${name})
  set_target_properties(gradpool_${name} PROPERTIES EXPORT_NAME ${name})
  set_property(GLOBAL APPEND PROPERTY GRADPOOL_LIBRARIES gradpool_${name})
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
