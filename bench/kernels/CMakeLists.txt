gradpool_program(bench_kernels SOURCES main.cc bandwidth.cc rounds.cc stream.cc
  DEPS gradpool::model hwy::hwy)
