# A ctest test for each file, and one more, labelled "full", for a file's tests with that mark.

function(gradpool_pytest name file selection)
  add_test(NAME python.${name}
    COMMAND ${Python_EXECUTABLE} -m pytest --quiet -m "${selection}" ${file})
  set_tests_properties(python.${name} PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1 ${ARGN})
endfunction()

file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file ${files})
  string(REGEX REPLACE ".*/test_(.*)\\.py$" "\\1" name ${file})
  file(STRINGS ${file} full_marks REGEX "pytest\\.mark\\.full")
  if(full_marks)
    gradpool_pytest(${name}.full ${file} full LABELS full RUN_SERIAL ON TIMEOUT 7200)
  endif()
  if(NOT full_marks MATCHES "^pytestmark")
    gradpool_pytest(${name} ${file} "not full" TIMEOUT 600)
  endif()
endforeach()
