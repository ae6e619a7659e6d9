cmake_minimum_required(VERSION 3.22)
project(gradpool VERSION 0.1.0 LANGUAGES C CXX)

option(GRADPOOL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(GRADPOOL_BUILD_EXAMPLES "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(GRADPOOL_BUILD_AUTODIFF "Build the autodiff library" ON)
option(GRADPOOL_BUILD_PYTHON "Build the Python package" OFF)
option(GRADPOOL_INSTALL "Install the daemon, the libraries and their headers" ${PROJECT_IS_TOP_LEVEL})
option(GRADPOOL_WERROR "Treat warnings as errors" OFF)
set(GRADPOOL_SANITIZER "" CACHE STRING "A value for -fsanitize=, such as thread")
set(GRADPOOL_BATCH_SIZE 16 CACHE STRING "How many files to compile as one; fewer need less memory")
option(GRADPOOL_LIBFUZZER "Build the fuzzers too; needs clang and a sanitizer" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/dependencies.cmake)
include(cmake/sanitizers.cmake)
include(cmake/targets.cmake)

# Inside another project, only what that links is compiled.
set(when_needed)
if(NOT PROJECT_IS_TOP_LEVEL AND NOT GRADPOOL_INSTALL)
  set(when_needed EXCLUDE_FROM_ALL)
endif()

foreach(folder base tensor spec accumulator model optimizer checkpoint proto wire server client cli)
  add_subdirectory(${folder} ${when_needed})
endforeach()

if(GRADPOOL_BUILD_AUTODIFF)
  add_subdirectory(autodiff ${when_needed})
endif()

if(GRADPOOL_INSTALL)
  include(cmake/install.cmake)
  # The image's build context leaves deploy/ out.
  if(PROJECT_IS_TOP_LEVEL AND EXISTS ${PROJECT_SOURCE_DIR}/deploy/debian)
    include(cmake/debian.cmake)
  endif()
endif()

if(GRADPOOL_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(GRADPOOL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(GRADPOOL_BUILD_EXAMPLES)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
