add_subdirectory(data)
if(GRADPOOL_BUILD_AUTODIFF)
  add_subdirectory(support)
  add_subdirectory(fashion_mnist)
  add_subdirectory(text)
endif()

# Each trains through a server in its own process, and fails if it misses its accuracy.
if(GRADPOOL_BUILD_AUTODIFF)
  foreach(example convnet rnn)
    gradpool_program(${example} SOURCES ${example}.cc
      DEPS gradpool::autodiff gradpool::client gradpool::example_data gradpool::server)
    add_test(NAME examples.${example} COMMAND ${example})
    set_tests_properties(examples.${example} PROPERTIES LABELS full PROCESSORS 2 TIMEOUT 900)
  endforeach()

  # tests/python/test_cpp_transformer.py compares this one with PyTorch.
  gradpool_program(transformer SOURCES transformer.cc
    DEPS absl::flags_parse gradpool::autodiff gradpool::client gradpool::example_data
    gradpool::optimizer gradpool::server)
endif()
