# A user's project that has only C. PROGRAM is its source file.
cmake_minimum_required(VERSION 3.22)
project(c_consumer LANGUAGES C)

find_package(gradpool 0.1 REQUIRED COMPONENTS autodiff c)

foreach(library autodiff c)
  add_executable(with_${library} ${PROGRAM})
  target_link_libraries(with_${library} PRIVATE gradpool::${library})
endforeach()
