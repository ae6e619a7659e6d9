find_package(ZLIB REQUIRED)

gradpool_library(example_data gradpool::tensor)
target_link_libraries(gradpool_example_data PRIVATE ZLIB::ZLIB)
