# find_package(gradpool) gives gradpool::client, gradpool::server, gradpool::optimizer and, if it was
# built, gradpool::autodiff and its C API gradpool::c. Any of them may be named as a component.
# A project that has only C gets only the C API, under both names.

# Where /lib is a link to /usr/lib, the headers are not beside the path by which this was found.
file(REAL_PATH ${CMAKE_CURRENT_LIST_DIR} gradpool_folder)

include(${gradpool_folder}/gradpoolCTargets.cmake OPTIONAL)

if(CMAKE_CXX_COMPILER_LOADED)
  set(gradpool_callers_prefix_path "${CMAKE_PREFIX_PATH}")
  include(${gradpool_folder}/grpc_prefix.cmake)
  include(${gradpool_folder}/gradpoolDependencies.cmake)
  set(CMAKE_PREFIX_PATH "${gradpool_callers_prefix_path}")
  if(DEFINED gradpool_FOUND AND NOT gradpool_FOUND)
    return()
  endif()
  include(${gradpool_folder}/gradpoolTargets.cmake)
elseif(NOT TARGET gradpool::c)
  set(gradpool_FOUND FALSE)
  set(gradpool_NOT_FOUND_MESSAGE "This gradpool was built without autodiff, so it needs C++.")
  return()
elseif(NOT TARGET gradpool::autodiff)
  add_library(gradpool::autodiff ALIAS gradpool::c)
endif()

foreach(gradpool_component ${gradpool_FIND_COMPONENTS})
  if(TARGET gradpool::${gradpool_component})
    set(gradpool_${gradpool_component}_FOUND TRUE)
  elseif(gradpool_FIND_REQUIRED_${gradpool_component})
    set(gradpool_FOUND FALSE)
    set(gradpool_NOT_FOUND_MESSAGE "This gradpool has no component '${gradpool_component}'.")
    if(NOT CMAKE_CXX_COMPILER_LOADED)
      string(APPEND gradpool_NOT_FOUND_MESSAGE " All but 'c' and 'autodiff' need C++ enabled.")
    endif()
  endif()
endforeach()
