gradpool_program(one_hot SOURCES one_hot.cc DEPS gradpool::client)
add_dependencies(one_hot gradpool)

if(GRADPOOL_BUILD_PYTHON)
  # One run for all the files, so that they share an image.
  set(pytest ${Python_EXECUTABLE} -m pytest --quiet -rs ${CMAKE_CURRENT_SOURCE_DIR})
  add_test(NAME deploy.containers COMMAND ${pytest} -m "docker and not full")
  add_test(NAME deploy.files COMMAND ${pytest} -m "not docker and not full")
  add_test(NAME deploy.full COMMAND ${pytest} -m full)
  set_tests_properties(deploy.containers deploy.files deploy.full PROPERTIES
    ENVIRONMENT GRADPOOL_PROGRAMS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  # Its cost has it start first, since it is the longest.
  set_tests_properties(deploy.containers PROPERTIES COST 1000
    TIMEOUT 1500 SKIP_REGULAR_EXPRESSION "SKIPPED.*no Docker engine answers")
  set_tests_properties(deploy.full PROPERTIES LABELS full RUN_SERIAL ON TIMEOUT 7200)
endif()
