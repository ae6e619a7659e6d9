# shellcheck shell=bash
# Configures and builds with CMake.

# Relative paths let clones in different folders share the cache.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
JOBS=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# build_in FOLDER 'CMAKE OPTIONS' [TARGET...]
build_in() {
  local folder=$1 options
  read -ra options <<<"$2"
  shift 2
  if command -v ccache >/dev/null; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  # Not mold: version 1.10 makes a program that cannot start if its data begins on a page's edge.
  if command -v ld.lld >/dev/null; then options+=(-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld); fi
  if [[ ${CI:-} == true ]]; then options+=(-DGRADPOOL_WERROR=ON); fi
  if [[ ! -f $folder/build.ninja || $(cat "$folder/options" 2>/dev/null) != "${options[*]}" ]]; then
    cmake -S . -B "$folder" -G Ninja --log-level=WARNING "${options[@]}" >&2
    echo "${options[*]}" >"$folder/options"
  fi
  cmake --build "$folder" --parallel "$JOBS" --target "${@:-all}" >&2
}

# The Python package is built once scripts/python.sh has made the environment for it.
build() {
  local python=OFF
  if [[ -f build/venv/requirements.txt ]]; then python=ON; fi
  build_in build "-DGRADPOOL_BUILD_PYTHON=$python" "$@"
}
