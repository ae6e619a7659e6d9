# gradpool_fuzz_target(NAME FUNCTION SOURCES ... DEPS ...) also builds bin/fuzz_NAME, if it can.
function(gradpool_fuzz_target name function)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(fuzz_${name}_target STATIC ${ARG_SOURCES})
  gradpool_configure(fuzz_${name}_target)
  target_link_libraries(fuzz_${name}_target PRIVATE ${ARG_DEPS})
  target_link_libraries(fuzz_test PRIVATE fuzz_${name}_target)
  if(GRADPOOL_LIBFUZZER)
    gradpool_program(fuzz_${name} SOURCES libfuzzer.cc DEPS fuzz_${name}_target)
    target_compile_definitions(fuzz_${name} PRIVATE GRADPOOL_FUZZ_TARGET=${function})
    # The fuzzer is not to explore its own mutator.
    target_compile_options(fuzz_${name} PRIVATE -O1 -fno-sanitize=all)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  endif()
endfunction()

gradpool_program(fuzz_test SOURCES replay_test.cc DEPS GTest::gmock GTest::gtest_main)
target_compile_definitions(fuzz_test PRIVATE
  GRADPOOL_FUZZ_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/corpus")
gtest_discover_tests(fuzz_test TEST_PREFIX fuzz. DISCOVERY_MODE PRE_TEST)

gradpool_fuzz_target(chunks ReadChunks SOURCES chunks.cc decoded.cc DEPS gradpool::wire)
gradpool_fuzz_target(checkpoints ReadCheckpoint
  SOURCES checkpoints.cc restored.cc DEPS gradpool::checkpoint)
gradpool_fuzz_target(graphs ReadGraph
  SOURCES graphs.cc DEPS gradpool::autodiff gradpool::graph_proto)
