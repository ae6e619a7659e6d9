# cmake -DPAGE=FILE.md -DLANGUAGE=cpp|c -DOUT=FILE -P extract.cmake
#
# Writes a page's code in one language as a source file. Its ```c blocks are together one program.
# Its ```cpp blocks run in order, as one test, and each may use or hide the names of those before.
# So does the code in a comment that begins with the line "<!-- cpp", which readers do not see: what
# the next block takes for granted, or assertions on what the last one did.

file(READ ${PAGE} rest)
set(opening "\n```${LANGUAGE}\n")
if(LANGUAGE STREQUAL "cpp")
  set(hidden "\n<!-- cpp\n")
  string(REPLACE "${hidden}" "${opening}" rest "${rest}")
  string(REPLACE "\n-->" "\n```" rest "${rest}")
endif()
string(LENGTH "${opening}" opening_length)

set(code "")
set(closing "")
string(FIND "${rest}" "${opening}" start)
while(start GREATER_EQUAL 0)
  math(EXPR start "${start} + ${opening_length}")
  string(SUBSTRING "${rest}" ${start} -1 rest)
  string(FIND "${rest}" "\n```" end)
  string(SUBSTRING "${rest}" 0 ${end} block)
  if(LANGUAGE STREQUAL "cpp")
    string(APPEND code "{\n")
    string(APPEND closing "}")
  endif()
  string(APPEND code "${block}\n")
  string(FIND "${rest}" "${opening}" start)
endwhile()

if(LANGUAGE STREQUAL "cpp")
  cmake_path(GET PAGE STEM name)
  string(MAKE_C_IDENTIFIER ${name} name)
  set(code "#include \"tests/docs/reader.h\"\n\nTEST_F(DocsTest, ${name}) {\n${code}${closing}}\n")
endif()
file(WRITE ${OUT} "${code}")
