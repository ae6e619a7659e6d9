#!/usr/bin/env bash
# Builds and runs the C++ tests against the libraries of environment.yml, in build/conda.
#
#   test-with-conda.sh [FOLDER]   FOLDER has the environment, which is made if it is not there
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/install.sh
source scripts/install.sh
# shellcheck source=scripts/build.sh
source scripts/build.sh

if ! command -v micromamba >/dev/null; then
  echo "There is no micromamba here, so nothing is built against conda-forge." >&2
  exit 77
fi
# A changed file gets a new environment, with whatever is newest by then.
prefix=${1:-$CACHE_DIR/conda-$(sha256sum environment.yml | cut -c1-12)}
if [[ ! -d $prefix/conda-meta ]]; then
  micromamba create --yes --quiet --prefix "$prefix" --file environment.yml
fi
inside() { micromamba run --prefix "$prefix" "$@"; }

fresh=(--fresh)
if grep -qsF "$prefix/" build/conda/CMakeCache.txt; then fresh=(); fi
inside cmake -S . -B build/conda -G Ninja --log-level=WARNING "${fresh[@]}" \
  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DGRADPOOL_BUILD_EXAMPLES=OFF
inside cmake --build build/conda --parallel "$JOBS"
inside ctest --test-dir build/conda --parallel "$JOBS" --output-on-failure --no-tests=error \
  --label-exclude 'full|rebuilds'
