find_package(CLI11 CONFIG REQUIRED)

gradpool_library(cli gradpool::client gradpool::server)
target_link_libraries(gradpool_cli PRIVATE CLI11::CLI11)
# The parser runs once, and optimising it takes the compiler half a minute.
set_source_files_properties(cli.cc PROPERTIES COMPILE_OPTIONS -O0)

gradpool_program(gradpool SOURCES main.cc DEPS gradpool::cli)
gradpool_optimize_lightly(gradpool_cli)
