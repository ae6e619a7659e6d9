# What `cmake --install` installs, as the components "daemon" and "development".
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS gradpool COMPONENT daemon)

get_property(gradpool_libraries GLOBAL PROPERTY GRADPOOL_LIBRARIES)
list(REMOVE_ITEM gradpool_libraries gradpool_cli)
install(TARGETS ${gradpool_libraries} EXPORT gradpool COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(with_autodiff TRUE)
if(NOT GRADPOOL_BUILD_AUTODIFF)
  set(with_autodiff FALSE)
  set(unbuilt_headers PATTERN autodiff EXCLUDE PATTERN autodiff.h EXCLUDE)
endif()
install(DIRECTORY include/gradpool TYPE INCLUDE COMPONENT development ${unbuilt_headers})
install(DIRECTORY proto/gradpool DESTINATION ${CMAKE_INSTALL_DATADIR}/gradpool/proto
  COMPONENT development)

# A user's project must find protobuf in the way that this one did.
set(protobuf_search MODULE)
if(Protobuf_CONFIG)
  set(protobuf_search "CONFIG \${gradpool_beside_grpc}")
endif()
set(staged ${PROJECT_BINARY_DIR}/packaging)
configure_file(cmake/gradpoolDependencies.cmake.in ${staged}/gradpoolDependencies.cmake @ONLY)
write_basic_package_version_file(${staged}/gradpoolConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/gradpool)
install(EXPORT gradpool NAMESPACE gradpool:: FILE gradpoolTargets.cmake
  DESTINATION ${package_folder} COMPONENT development)
install(FILES cmake/gradpoolConfig.cmake cmake/grpc_prefix.cmake
  ${staged}/gradpoolConfigVersion.cmake ${staged}/gradpoolDependencies.cmake
  DESTINATION ${package_folder} COMPONENT development)

# The C library has an export of its own, since it needs none of the others' dependencies.
if(GRADPOOL_BUILD_AUTODIFF)
  install(TARGETS gradpool_c EXPORT gradpool_c COMPONENT development
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT gradpool_c NAMESPACE gradpool:: FILE gradpoolCTargets.cmake
    DESTINATION ${package_folder} COMPONENT development)
  list(APPEND gradpool_libraries gradpool_c)

  file(RELATIVE_PATH headers_from_libraries
    ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/gradpool.pc.in ${staged}/gradpool.pc @ONLY)
  install(FILES ${staged}/gradpool.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
    COMPONENT development)
endif()
