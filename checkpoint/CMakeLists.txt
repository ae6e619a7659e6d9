find_package(nlohmann_json CONFIG REQUIRED)
find_path(GRADPOOL_XXHASH_INCLUDE xxhash.h REQUIRED)

gradpool_library(checkpoint gradpool::model)
target_link_libraries(gradpool_checkpoint PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(gradpool_checkpoint SYSTEM PRIVATE ${GRADPOOL_XXHASH_INCLUDE})
gradpool_optimize_lightly(gradpool_checkpoint)
set_source_files_properties(checksum.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
