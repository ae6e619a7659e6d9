#!/usr/bin/env bash
# Installs a build into a new prefix, and links a C program to it with no C++ compiler: through
# pkg-config, and through find_package.
#
#   link-from-c.sh BUILD_FOLDER C_COMPILER
set -euo pipefail
here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
program=$here/../autodiff/c_api_test.c
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
export CC=$2 CXX=false

cmake --install "$1" --prefix "$work/prefix" --component development >/dev/null

PKG_CONFIG_PATH=$(dirname "$(find "$work/prefix" -name gradpool.pc)")
export PKG_CONFIG_PATH
libraries=$(pkg-config --variable=libdir gradpool)
read -ra flags <<<"$(pkg-config --cflags --libs gradpool)"
"$CC" -std=c99 "$program" "${flags[@]}" -o "$work/program"
LD_LIBRARY_PATH=$libraries "$work/program"

# The C++ inside must not clash with a program's own.
symbols=$(nm --dynamic --defined-only "$libraries/libgradpool_c.so")
if grep --invert-match ' gp_' <<<"$symbols"; then
  echo "The library exports more than the C API." >&2
  exit 1
fi

cmake -S "$here/c_consumer" -B "$work/build" -G Ninja --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$work/prefix" -DPROGRAM="$program"
cmake --build "$work/build"
"$work/build/with_c"
"$work/build/with_autodiff"
