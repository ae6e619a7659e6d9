find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(tomlplusplus CONFIG REQUIRED)

gradpool_library(cli gradpool::checkpoint gradpool::client gradpool::server absl::synchronization)
target_link_libraries(gradpool_cli PRIVATE
  CLI11::CLI11 nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus
  $<TARGET_NAME_IF_EXISTS:absl::log_initialize> $<TARGET_NAME_IF_EXISTS:absl::log_sink_registry>)
# Nothing here runs often, and optimising the parser alone takes the compiler half a minute.
target_compile_options(gradpool_cli PRIVATE -O0)
set_source_files_properties(commands/demo_command.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

gradpool_program(gradpool SOURCES main.cc DEPS gradpool::cli)
# The linker keeps the first copy of each inline function, such as std::string's. The daemon must not
# get the unoptimised ones of this folder, so the objects that it runs come first.
foreach(library base tensor accumulator model spec service_proto wire server)
  target_sources(gradpool PRIVATE $<TARGET_OBJECTS:gradpool_${library}>)
endforeach()
