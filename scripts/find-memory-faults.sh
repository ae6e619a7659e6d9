#!/usr/bin/env bash
# Runs the C++ tests under AddressSanitizer and UBSan, in build/asan. Arguments go to CTest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/install.sh
source scripts/install.sh
# shellcheck source=scripts/build.sh
source scripts/build.sh
# shellcheck source=scripts/sanitized.sh
source scripts/sanitized.sh
build_sanitized all

# The subject of these is the allocator, which the sanitizer replaces. The other build runs them.
of_the_allocator='BufferPool\.Reuses|BoundedTest\.FastSendersWaitForRoom'

# Reports go to files, because no test notices every daemon that dies.
reports=$PWD/$SANITIZED/reports
rm -rf "$reports"
mkdir "$reports"
status=0
ASAN_OPTIONS+=" log_path='$reports/report'" UBSAN_OPTIONS+=" log_path='$reports/report'" \
  ctest --test-dir "$SANITIZED" --parallel "$JOBS" --output-on-failure --no-tests=error \
  --label-exclude full --exclude-regex "$of_the_allocator" "$@" || status=$?
while read -r report; do
  cat "$report" >&2
  status=1
done < <(grep -rlE '^SUMMARY: |runtime error: ' "$reports")
exit "$status"
