find_package(PkgConfig REQUIRED)
pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET GLOBAL openblas)

gradpool_library(autodiff gradpool::tensor)
target_link_libraries(gradpool_autodiff PRIVATE
  gradpool::graph_proto absl::flat_hash_map hwy::hwy PkgConfig::OpenBLAS)
# Loops with a square root or a comparison vectorise only with these. Neither changes a result.
if(NOT GRADPOOL_SANITIZER)
  target_compile_options(gradpool_autodiff PRIVATE -fno-math-errno -fno-trapping-math)
endif()
