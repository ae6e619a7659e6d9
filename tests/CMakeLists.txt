find_package(GTest CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
include(GoogleTest)

if(GRADPOOL_BUILD_PYTHON)
  add_subdirectory(python)
endif()

# Optimising tests costs more time in the compiler than it saves when they run.
if(NOT GRADPOOL_SANITIZER)
  add_compile_options(-O0)
endif()

# gradpool_test(FOLDER [DEPS...]) builds tests/FOLDER as bin/FOLDER_test. Suites whose names
# begin with Full get the label "full".
function(gradpool_test folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc ${folder}/*.c)
  gradpool_program(${folder}_test SOURCES ${sources}
    DEPS ${ARGN} gradpool::tensor GTest::gmock GTest::gtest_main)
  set(discovery ${folder}_test TEST_PREFIX ${folder}. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  gtest_discover_tests(${discovery} TEST_FILTER -Full* PROPERTIES TIMEOUT 300)
  gtest_discover_tests(${discovery} TEST_FILTER Full* PROPERTIES TIMEOUT 900 LABELS full)
endfunction()

gradpool_test(base)
gradpool_test(tensor hwy::hwy)
gradpool_test(spec gradpool::spec)
gradpool_test(wire gradpool::wire)
gradpool_test(server gradpool::client gradpool::server)
target_sources(server_test PRIVATE model/simulation/history.cc)
gradpool_test(cli gradpool::cli nlohmann_json::nlohmann_json spdlog::spdlog)
target_compile_definitions(cli_test PRIVATE GRADPOOL_SOURCE="${PROJECT_SOURCE_DIR}")
add_dependencies(cli_test gradpool)
gradpool_test(accumulator gradpool::accumulator)
gradpool_test(model gradpool::model hwy::hwy nlohmann_json::nlohmann_json)
target_sources(model_test PRIVATE conformance/json_tensor.cc)
target_compile_definitions(model_test PRIVATE
  GRADPOOL_OPTIMIZER_CASES="${CMAKE_CURRENT_SOURCE_DIR}/conformance/data/optimizers.json")

gradpool_program(scripted_worker SOURCES support/scripted_worker.cc DEPS gradpool::client)
gradpool_test(client gradpool::client gradpool::server)
target_sources(client_test PRIVATE support/proxy.cc)
add_dependencies(client_test gradpool scripted_worker)
# The tests of models again, on a cluster. Those left out count one server's bytes or memory.
set(on_shards
  ModelTest.* ServingTest.* JoiningTest.* QuorumTest.* RecipeTest.* JobTest.* DeterministicTest.* FreshTest.*
  WorkerProcessTest.* LargeMessageTest.* OnceWhileWaitingTest.* OnceTest.A*Push* OnceTest.AStep*
  OnceTest.AnAssign* SmallOnceTest.ALookup* WholeTest.APushWith* UntornTest.*Race*
  PipesTest.GoOn* BadPushTest.* DepositTest.* CountedTest.* AgreedTest.* UnblockedTest.AWorker* CompressionTest.* SharedMemoryTest.Results* WholeTest.AStepThat*)
list(JOIN on_shards : on_shards)
gtest_discover_tests(client_test TEST_PREFIX shards. TEST_FILTER ${on_shards}
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES TIMEOUT 300 ENVIRONMENT GRADPOOL_TEST_SHARDS=3)
# On one host clients choose shared memory, so those with large tensors run again without it.
set(large "LargeMessageTest.*:UntornTest.*Race*:CompressionTest.*:BoundedTest.A*Push*:BoundedTest.What*")
foreach(transport grpc network)
  gtest_discover_tests(client_test TEST_PREFIX ${transport}. TEST_FILTER ${large}:Shard*
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 300 ENVIRONMENT GRADPOOL_TRANSPORT=${transport})
endforeach()

gradpool_test(checkpoint gradpool::checkpoint gradpool::client gradpool::server)
target_compile_definitions(checkpoint_test PRIVATE
  GRADPOOL_CHECKPOINT_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/checkpoint/data")
add_dependencies(checkpoint_test gradpool)

add_subdirectory(deploy)
add_subdirectory(install)

if(GRADPOOL_BUILD_AUTODIFF)
  add_subdirectory(conformance)
  add_subdirectory(autodiff)
  add_subdirectory(docs)
  add_subdirectory(fuzz)
endif()

# These build gradpool again: with sanitizers, with bugs that tests must find, and on conda-forge.
if(GRADPOOL_SANITIZER STREQUAL "thread")
  gradpool_program(threads_test
    SOURCES base/threads_test.cc accumulator/threads_test.cc model/threads_test.cc
    DEPS gradpool::model GTest::gtest_main)
elseif(NOT GRADPOOL_SANITIZER)
  add_test(NAME threads.HaveNoDataRace COMMAND ${PROJECT_SOURCE_DIR}/scripts/find-races.sh)
  add_test(NAME planted.BugsAreFound COMMAND ${PROJECT_SOURCE_DIR}/scripts/find-planted-bugs.sh)
  add_test(NAME sanitizers.FindNoFault COMMAND ${PROJECT_SOURCE_DIR}/scripts/find-memory-faults.sh)
  add_test(NAME conda.TestsPass COMMAND ${PROJECT_SOURCE_DIR}/scripts/test-with-conda.sh)
  set_tests_properties(threads.HaveNoDataRace sanitizers.FindNoFault PROPERTIES
    RUN_SERIAL ON TIMEOUT 3600 LABELS rebuilds)
  set_tests_properties(planted.BugsAreFound PROPERTIES
    RUN_SERIAL ON TIMEOUT 3600 LABELS "full;rebuilds")
  set_tests_properties(conda.TestsPass PROPERTIES
    RUN_SERIAL ON TIMEOUT 7200 LABELS "full;rebuilds" SKIP_RETURN_CODE 77)
endif()
