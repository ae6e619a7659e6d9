gradpool_program(bench_tables SOURCES tables.cc DEPS gradpool::model)
add_subdirectory(kernels)
add_subdirectory(rounds)

if(GRADPOOL_BUILD_AUTODIFF)
  gradpool_program(bench_autodiff SOURCES autodiff.cc DEPS gradpool::autodiff)
endif()
