add_subdirectory(data)
if(GRADPOOL_BUILD_AUTODIFF)
  add_subdirectory(fashion_mnist)
endif()
