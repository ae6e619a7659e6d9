gradpool_program(bench_tables SOURCES tables.cc DEPS gradpool::model)
add_subdirectory(rounds)
