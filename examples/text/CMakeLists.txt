add_library(text_classifier OBJECT classifier.cc)
gradpool_configure(text_classifier)
target_link_libraries(text_classifier PUBLIC gradpool::autodiff gradpool::example_data)

gradpool_program(text_worker SOURCES worker.cc DEPS text_classifier gradpool::client)
gradpool_program(text_demo SOURCES demo.cc DEPS text_classifier gradpool::example_support)
add_dependencies(text_demo gradpool text_worker)

add_test(NAME examples.TextDemoReaches075 COMMAND text_demo)
set_tests_properties(examples.TextDemoReaches075 PROPERTIES
  PASS_REGULAR_EXPRESSION "test accuracy 0\\.(7[5-9]|[89])" PROCESSORS 2 TIMEOUT 600)
