#!/usr/bin/env bash
# Runs the C++ tests under AddressSanitizer and UBSan, in build/asan.
#
#   find-memory-faults.sh [--all] [CTEST OPTION...]   --all adds those that mostly repeat others
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/install.sh
source scripts/install.sh
# shellcheck source=scripts/build.sh
source scripts/build.sh
# shellcheck source=scripts/sanitized.sh
source scripts/sanitized.sh
build_sanitized all

# The subject of these is the allocator or the stack, which the sanitizer replaces. The other build
# runs them.
left_out='BufferPool\.Reuses|BoundedTest\.(FastSenders|Bookkeeping)|(Fits|Within)TheStack'
if [[ ${1:-} == --all ]]; then
  shift
else
  # This build is up to a hundred times slower, and these walk the same code again and again.
  left_out+='|^(shards|grpc|network)\.|OnceTest.*/Small|TwentyKills|EachOfFifty|InspectTakesNo|AMillionRows'
  left_out+='|SightingsAreBounded|KeysStopAtTheLimit|AShardOutwaitsAnother|SealedButWrong|^conformance\.'
  left_out+='|EveryOptimizerGivesTheBits|TwoShardsRestoresOntoThree|NeverErasesTheNextOnes|SteadyBatch\.'
  left_out+='|DoNotStarveAWorker|ALedgerOfFormatTwo.*/3|DurableFolderKeeping.*/3|DurableHistory\.'
  export GRADPOOL_HISTORIES=${GRADPOOL_HISTORIES:-20}
fi

# Reports go to files, because no test notices every daemon that dies.
reports=$PWD/$SANITIZED/reports
rm -rf "$reports"
mkdir "$reports"
status=0
ASAN_OPTIONS+=" log_path='$reports/report'" UBSAN_OPTIONS+=" log_path='$reports/report'" \
  ctest --test-dir "$SANITIZED" --parallel "$JOBS" --output-on-failure --no-tests=error \
  --label-exclude full --exclude-regex "$left_out" "$@" || status=$?
while read -r report; do
  cat "$report" >&2
  status=1
done < <(grep -rlE '^SUMMARY: |runtime error: ' "$reports")
exit "$status"
