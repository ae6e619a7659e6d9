# Builds with GRADPOOL_SANITIZER. With AddressSanitizer everything is built a second time for each
# change, so there compile time comes first: only vector code is optimised.

if(GRADPOOL_SANITIZER)
  add_compile_options(
    -fsanitize=${GRADPOOL_SANITIZER} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -pthread)
  add_link_options(-fsanitize=${GRADPOOL_SANITIZER})
  if(NOT GRADPOOL_SANITIZER MATCHES "address")
    add_compile_options(-O1)
  endif()
endif()

if(GRADPOOL_LIBFUZZER)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
