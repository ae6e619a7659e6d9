#!/usr/bin/env bash
# A compiler launcher for a project that has fetched gradpool. It compiles gradpool's files as if in
# build/ of a checkout, so that ccache has the objects of `./run build` for them.
set -euo pipefail

source=$PWD/_deps/gradpool-src binary=$PWD/_deps/gradpool-build
if [[ ${*: -1} != "$PWD"/_deps/* ]]; then exec "$@"; fi

mkdir -p "$source/build"
for folder in "$binary"/*/; do
  link=$source/build/$(basename "$folder")
  ln -sT "$folder" "$link" 2>/dev/null || [[ -L $link ]]
done
words=("${@/"$binary"/"$source/build"}")
words=("${words[@]/#_deps/"$PWD/_deps"}")  # The outputs, which stay where they are.
cd "$source/build"
CCACHE_BASEDIR=$source CCACHE_NOHASHDIR=1 exec ccache "${words[@]}"
