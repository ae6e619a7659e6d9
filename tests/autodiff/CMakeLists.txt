file(GLOB sources CONFIGURE_DEPENDS *.cc)
set(libraries
  gradpool::autodiff gradpool::graph_proto gradpool::client gradpool::optimizer gradpool::server
  hwy::hwy)
if(GRADPOOL_BUILD_EXAMPLES)
  list(APPEND libraries gradpool::example_data)
else()
  list(FILTER sources EXCLUDE REGEX "example_data_test")
endif()
gradpool_program(autodiff_test SOURCES ${sources} DEPS ${libraries} GTest::gmock GTest::gtest_main)
target_compile_definitions(autodiff_test PRIVATE STORED_GRAPHS="${CMAKE_CURRENT_SOURCE_DIR}/data")
gtest_discover_tests(autodiff_test TEST_PREFIX autodiff. DISCOVERY_MODE PRE_TEST)

# A program of its own, to show that the header is C99 and that C can link the library.
gradpool_program(autodiff_c_test SOURCES c_api_test.c DEPS gradpool::autodiff)
set_target_properties(autodiff_c_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(autodiff_c_test PRIVATE -pedantic-errors)
add_test(NAME autodiff.CApi COMMAND autodiff_c_test)
