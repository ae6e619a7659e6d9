# shellcheck shell=bash
# The build with AddressSanitizer and UBSan, which the fuzzers and the sanitized tests share.

SANITIZED=build/asan

# A request for more memory than there is must fail as it does without a sanitizer.
export ASAN_OPTIONS="allocator_may_return_null=1 ${ASAN_OPTIONS:-}"
export LSAN_OPTIONS="suppressions='$PWD/scripts/leaks-elsewhere.txt' print_suppressions=0 ${LSAN_OPTIONS:-}"
export UBSAN_OPTIONS="print_stacktrace=1 ${UBSAN_OPTIONS:-}"

# build_sanitized [TARGET...]
build_sanitized() {
  install_packages "${BUILD_PACKAGES[@]}" clang-22 libclang-rt-22-dev llvm-22
  local options=(
    -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22
    # This type has no flags, so the assertions of Abseil and protobuf stay in.
    -DCMAKE_BUILD_TYPE=None
    "-DGRADPOOL_SANITIZER=address,undefined" -DGRADPOOL_LIBFUZZER=ON -DGRADPOOL_BUILD_EXAMPLES=OFF
  )
  # The other build, and the linter, see to warnings.
  CI=false build_in "$SANITIZED" "${options[*]}" "$@"
}
