find_package(nlohmann_json CONFIG REQUIRED)

set(floors bare_grpc.cc bare_shm.cc)
gradpool_program(bench_rounds SOURCES main.cc gradpool_worker.cc workload.cc ${floors}
  DEPS gradpool::client nlohmann_json::nlohmann_json)
# gradpool picks its vector instructions at run time, so the floors must have the best ones too.
set_source_files_properties(${floors} PROPERTIES COMPILE_OPTIONS -march=native)
