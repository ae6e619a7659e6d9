# Compiles and runs the C++ and the C in README.md and docs/*.md, as extract.cmake describes.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})

foreach(page ${pages})
  cmake_path(GET page STEM name)
  foreach(language cpp c)
    file(STRINGS ${page} blocks REGEX "^```${language}$")
    if(NOT blocks)
      continue()
    endif()
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.${language})
    set(script ${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake)
    add_custom_command(OUTPUT ${source} DEPENDS ${page} ${script} VERBATIM
      COMMAND ${CMAKE_COMMAND} -DPAGE=${page} -DLANGUAGE=${language} -DOUT=${source} -P ${script})

    set(program docs_${name}_${language})
    add_executable(${program} ${source})
    target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR})
    # What a careful user compiles with. A dropped status is among these warnings.
    target_compile_options(${program} PRIVATE
      -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${GRADPOOL_WERROR}>:-Werror>)
    if(language STREQUAL "c")
      target_link_libraries(${program} PRIVATE gradpool::c)
    else()
      target_link_libraries(${program} PRIVATE
        gradpool::autodiff gradpool::client gradpool::optimizer gradpool::server GTest::gtest_main)
    endif()
    add_test(NAME docs.${name}.${language} COMMAND ${program})
  endforeach()
endforeach()
