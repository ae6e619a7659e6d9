# find_package(gradpool) gives gradpool::client, gradpool::server and, if it was built,
# gradpool::autodiff. Any of them may be named as a component.

# Where /lib is a link to /usr/lib, the headers are not beside the path by which this was found.
file(REAL_PATH ${CMAKE_CURRENT_LIST_DIR} gradpool_folder)

set(gradpool_callers_prefix_path "${CMAKE_PREFIX_PATH}")
include(${gradpool_folder}/grpc_prefix.cmake)
include(${gradpool_folder}/gradpoolDependencies.cmake)
set(CMAKE_PREFIX_PATH "${gradpool_callers_prefix_path}")
if(DEFINED gradpool_FOUND AND NOT gradpool_FOUND)
  return()
endif()

include(${gradpool_folder}/gradpoolTargets.cmake)

foreach(gradpool_component ${gradpool_FIND_COMPONENTS})
  if(TARGET gradpool::${gradpool_component})
    set(gradpool_${gradpool_component}_FOUND TRUE)
  elseif(gradpool_FIND_REQUIRED_${gradpool_component})
    set(gradpool_FOUND FALSE)
    set(gradpool_NOT_FOUND_MESSAGE "This gradpool has no component '${gradpool_component}'.")
  endif()
endforeach()
