gradpool_library(base
  absl::cord absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::inlined_vector absl::status
  absl::statusor absl::str_format absl::strings absl::time Threads::Threads)
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS GRADPOOL_VERSION="${PROJECT_VERSION}")
