# A user's project. It takes gradpool from the git URL in GRADPOOL_URL, or else an installed one.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(GRADPOOL_URL)
  include(FetchContent)
  FetchContent_Declare(gradpool GIT_REPOSITORY ${GRADPOOL_URL} GIT_TAG main)
  FetchContent_MakeAvailable(gradpool)
else()
  find_package(gradpool 0.1 REQUIRED COMPONENTS client server autodiff)
endif()

add_executable(train train.cc)
target_link_libraries(train PRIVATE gradpool::client gradpool::server gradpool::autodiff)
