#!/usr/bin/env bash
# Runs the threaded tests of base/, accumulator/ and model/ under ThreadSanitizer, in build/tsan.
# Arguments go to GoogleTest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/build.sh
source scripts/build.sh
build_in build/tsan \
  "-DGRADPOOL_SANITIZER=thread -DGRADPOOL_BUILD_AUTODIFF=OFF -DGRADPOOL_BUILD_EXAMPLES=OFF" \
  threads_test

# Older sanitizers cannot start where the kernel randomises many bits of an address. Some
# containers forbid turning that off.
launcher=()
if setarch --addr-no-randomize true 2>/dev/null; then launcher=(setarch --addr-no-randomize); fi
TSAN_OPTIONS="halt_on_error=1 ${TSAN_OPTIONS:-}" "${launcher[@]}" build/tsan/bin/threads_test "$@"
