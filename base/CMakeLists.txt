find_package(nlohmann_json CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)

gradpool_library(base
  absl::cord absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::inlined_vector absl::status
  absl::statusor absl::str_format absl::strings absl::time Threads::Threads)
target_link_libraries(gradpool_base PRIVATE
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> spdlog::spdlog)
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS GRADPOOL_VERSION="${PROJECT_VERSION}")
