# The .deb: what install.cmake installs, and the component "debian", which has a place only there.
# Build the target gradpool_deb_contents before running cpack.

set(staged ${PROJECT_BINARY_DIR}/packaging)
set(in_deb COMPONENT debian EXCLUDE_FROM_ALL)

set(shells bash fish zsh)
set(completions
  bash-completion/completions/gradpool
  fish/vendor_completions.d/gradpool.fish
  zsh/vendor-completions/_gradpool)
add_custom_target(gradpool_deb_contents)
add_dependencies(gradpool_deb_contents gradpool ${gradpool_libraries})
foreach(shell completion IN ZIP_LISTS shells completions)
  cmake_path(GET completion FILENAME name)
  cmake_path(GET completion PARENT_PATH folder)
  add_custom_command(TARGET gradpool_deb_contents POST_BUILD
    COMMAND gradpool completion ${shell} > ${staged}/${name} VERBATIM)
  install(FILES ${staged}/${name} DESTINATION share/${folder} ${in_deb})
endforeach()

set(unit ${PROJECT_SOURCE_DIR}/deploy/systemd/gradpool.service)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${unit})
file(READ ${unit} text)
string(REPLACE /usr/local/bin/ /usr/bin/ text "${text}")
file(WRITE ${staged}/gradpool.service "${text}")
install(FILES ${staged}/gradpool.service DESTINATION lib/systemd/system ${in_deb})
install(FILES deploy/systemd/gradpool.env DESTINATION /etc/gradpool ${in_deb})

set(CPACK_GENERATOR DEB)
foreach(component daemon development debian)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} gradpool ${component} /)
endforeach()
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_CONTACT "gradpool maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "parameter server that does not wait for slow or dead workers")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "The daemon with a systemd unit, which is not enabled, and the C and C++
libraries with their headers. Only those need the recommended packages.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/debian_dependencies.cmake)
set(CPACK_DEBIAN_PACKAGE_DEPENDS passwd)
# For gradpoolDependencies.cmake.in. gRPC's CMake package fails without its plugin.
set(recommended
  libabsl-dev libgrpc++-dev libhwy-dev libopenblas-dev libprotobuf-dev libspdlog-dev libssl-dev
  pkg-config prometheus-cpp-dev protobuf-compiler-grpc)
list(JOIN recommended ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst postrm prerm)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${PROJECT_SOURCE_DIR}/deploy/debian/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
