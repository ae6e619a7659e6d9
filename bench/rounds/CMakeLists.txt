gradpool_program(bench_rounds SOURCES main.cc floor.cc gradpool_worker.cc DEPS gradpool::client)
add_dependencies(bench_rounds gradpool)
