if(GRADPOOL_BUILD_PYTHON)
  foreach(name deb fetch_content)
    add_test(NAME install.${name}
      COMMAND ${Python_EXECUTABLE} -m pytest --quiet -rs ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
    set_tests_properties(install.${name} PROPERTIES LABELS full RUN_SERIAL ON TIMEOUT 7200)
  endforeach()
  set_tests_properties(install.deb PROPERTIES
    SKIP_REGULAR_EXPRESSION "SKIPPED.*no Docker engine answers")
endif()

if(GRADPOOL_BUILD_AUTODIFF AND GRADPOOL_INSTALL AND NOT GRADPOOL_SANITIZER)
  add_test(NAME install.LinksFromC
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/link-from-c.sh ${PROJECT_BINARY_DIR} ${CMAKE_C_COMPILER})
endif()
