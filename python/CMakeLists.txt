# Builds the whole package, ready to import, as python/gradpool in the build folder.

if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_BINARY_DIR}/venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_BINARY_DIR}/venv/bin/python CACHE FILEPATH "")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT} NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
cmake_path(GET Python_EXECUTABLE PARENT_PATH python_programs)
find_program(PATCHELF patchelf HINTS ${python_programs} REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cc)
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
gradpool_configure(_native)
target_link_libraries(_native PRIVATE
  gradpool::client gradpool::server nlohmann_json::nlohmann_json Python::NumPy)
target_compile_definitions(_native PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY linked)

find_file(GRADPOOL_CLI11_HEADER CLI/CLI.hpp REQUIRED)
find_file(GRADPOOL_JSON_HEADER nlohmann/json.hpp REQUIRED)
find_file(GRADPOOL_CEREAL_HEADER cereal/cereal.hpp REQUIRED)
find_file(GRADPOOL_TOML_HEADER toml++/toml.h REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/gradpool)
add_custom_command(OUTPUT ${package}/bin/gradpool
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/bundle.py --patchelf ${PATCHELF}
    --module $<TARGET_FILE:_native> --program $<TARGET_FILE:gradpool> ${package}
    --header ${GRADPOOL_CEREAL_HEADER} --header ${GRADPOOL_CLI11_HEADER} --header ${GRADPOOL_JSON_HEADER}
    --header ${GRADPOOL_TOML_HEADER} --header ${GRADPOOL_XXHASH_INCLUDE}/xxhash.h
  DEPENDS _native gradpool bundle.py licences.py
  COMMENT "Giving the Python package its own copies of its libraries" VERBATIM)

file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  gradpool/*.py gradpool/*.pyi gradpool/py.typed)
foreach(file ${files})
  add_custom_command(OUTPUT ${file}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${file}
    DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${file} COMMENT "Copying ${file}" VERBATIM)
endforeach()
list(TRANSFORM files PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
add_custom_target(python_package ALL DEPENDS ${files} ${package}/bin/gradpool)

install(DIRECTORY ${package} DESTINATION . USE_SOURCE_PERMISSIONS
  COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
