find_package(PkgConfig REQUIRED)
pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET GLOBAL openblas)

gradpool_library(autodiff gradpool::tensor)
target_link_libraries(gradpool_autodiff PRIVATE
  gradpool::graph_proto absl::flat_hash_map hwy::hwy PkgConfig::OpenBLAS)
# Loops with a square root or a comparison vectorise only with these. Neither changes a result.
if(NOT GRADPOOL_SANITIZER)
  target_compile_options(gradpool_autodiff PRIVATE -fno-math-errno -fno-trapping-math)
endif()

# The C API alone, with all the C++ inside it, so that a C compiler can link it.
set(exported ${CMAKE_CURRENT_SOURCE_DIR}/c_api.map)
add_library(gradpool_c SHARED $<TARGET_OBJECTS:gradpool_autodiff>)
add_library(gradpool::c ALIAS gradpool_c)
set_target_properties(gradpool_c PROPERTIES
  EXPORT_NAME c LINKER_LANGUAGE CXX LINK_DEPENDS ${exported}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(gradpool_c INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(gradpool_c PRIVATE gradpool::autodiff)
target_link_options(gradpool_c PRIVATE LINKER:--version-script=${exported} LINKER:--as-needed)
