#!/usr/bin/env bash
# Tests the tests. Plants the bugs of tests/model/simulation/planted, one at a time, in a copy of
# the tree, and fails unless each is found: race-*.patch by ThreadSanitizer, shard-*.patch by the
# simulations of a cluster, and the others by that of a model. That they pass with no bug is for the
# ordinary tests to show. Arguments, if any, name the patches to plant.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

planted=tests/model/simulation/planted
if (($# == 0)); then set -- "$planted"/*.patch; fi

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar --create --exclude=./build --exclude=./dist --exclude=./.git . | tar --extract -C "$copy"
cd "$copy"
# shellcheck source=scripts/build.sh
source scripts/build.sh

simulate() { build "$1" && "build/bin/$1" --gtest_filter='Simulation.*'; }

for bug in "${@##*/}"; do
  check=(simulate model_test) sign='Replay this history with GRADPOOL_SEED'
  if [[ $bug == shard-* ]]; then check=(simulate server_test); fi
  if [[ $bug == race-* ]]; then
    check=(scripts/find-races.sh) sign='SUMMARY: ThreadSanitizer: data race'
  fi
  git apply "$planted/$bug"
  if "${check[@]}" >log 2>&1 || ! grep --quiet "$sign" log; then
    tail -n 40 log
    echo "NOT FOUND: $bug"
    exit 1
  fi
  echo "found $bug: $(grep --max-count=1 "$sign" log)"
  git apply --reverse "$planted/$bug"
done
