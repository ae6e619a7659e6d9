set(libraries gradpool::autodiff gradpool::client gradpool::example_data)
gradpool_program(fashion_mnist_worker SOURCES worker.cc DEPS ${libraries})
gradpool_program(fashion_mnist_demo SOURCES demo.cc DEPS ${libraries} gradpool::example_support)
gradpool_program(fashion_mnist_evaluator SOURCES evaluator.cc
  DEPS ${libraries} gradpool::example_support)
add_dependencies(fashion_mnist_demo gradpool fashion_mnist_worker)

add_test(NAME examples.FashionMnistDemoReaches088 COMMAND fashion_mnist_demo)
set_tests_properties(examples.FashionMnistDemoReaches088 PROPERTIES
  PASS_REGULAR_EXPRESSION "has been killed.*test accuracy 0\\.(8[89]|9)" PROCESSORS 2 TIMEOUT 600)
