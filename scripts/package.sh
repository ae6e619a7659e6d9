# shellcheck shell=bash
# ./run package [deb|wheel]: makes one or both in dist/, and prints their paths.

# For the release of Debian or Ubuntu that this runs on.
package_deb() {
  install_packages dpkg-dev file
  build gradpool_deb_contents
  (umask 022 && cpack --config build/CPackConfig.cmake -B "$scratch" >&2)
  rm -f dist/gradpool_*.deb
  mv "$scratch"/gradpool_*.deb dist/
  ls dist/gradpool_*.deb
}

# wheel_for PYTHON AUDITWHEEL_OPTION...: builds with the compiler and libraries of `inside`.
wheel_for() {
  local options=(--config-setting build-dir=build-wheel)
  if [[ ${CI:-} == true ]]; then options+=(--config-setting cmake.define.GRADPOOL_WERROR=ON); fi
  rm -rf build-wheel "$scratch"/*.whl
  CMAKE_BUILD_PARALLEL_LEVEL=$JOBS "${inside[@]}" "$1" -m build --wheel --outdir "$scratch" \
    "${options[@]}" . >&2
  # This checks that the wheel needs no library but those of any Linux, and tags it accordingly.
  PATH=$tools/bin:$PATH auditwheel repair "${@:2}" --wheel-dir dist "$scratch"/*.whl >&2
}

# conda_environment FOLDER SPEC...: makes it, of packages that run on glibc 2.28, if it is not there.
conda_environment() {
  if [[ -d $1/conda-meta ]]; then return; fi
  CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --override-channels \
    --channel conda-forge --prefix "$@" >&2
}

# Wheels carry their libraries. One is for Python 3.11, and one for every later Python.
package_wheel() {
  local tools=$CACHE_DIR/package-tools inside=()
  install_python_tools "$tools" scripts/package-requirements.txt
  # In a folder as deep as build/, ccache knows what was compiled there with the same compiler.
  temporary+=(build-wheel)
  if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
  rm -f dist/gradpool-*.whl

  if command -v micromamba >/dev/null; then
    local libraries version sysroot=sysroot_linux-64
    if [[ $(uname -m) != x86_64 ]]; then sysroot=sysroot_linux-$(uname -m); fi
    libraries=$CACHE_DIR/wheel-$(sha256sum environment.yml | cut -c1-12)
    conda_environment "$libraries" --file environment.yml "$sysroot=2.28"
    inside=(micromamba run --prefix "$libraries")
    for version in 3.11 3.12; do
      conda_environment "$CACHE_DIR/wheel-python-$version" "python=$version" python-build pip
      wheel_for "$CACHE_DIR/wheel-python-$version/bin/python" --plat "manylinux_2_28_$(uname -m)"
    done
  else
    echo "There is no micromamba here, so the wheel is for this system's glibc and python3." >&2
    install_packages python3-dev
    CXX=${CXX:-c++} wheel_for "$tools/bin/python"
  fi
  ls dist/gradpool-*.whl
}

kinds=("$@")
if (($# == 0)); then kinds=(deb wheel); fi
for kind in "${kinds[@]}"; do
  if [[ $kind != deb && $kind != wheel ]]; then
    echo "./run package: unknown package '$kind'; there are deb and wheel" >&2
    exit 2
  fi
done

install_packages "${BUILD_PACKAGES[@]}"
scratch=$(mktemp -d)
temporary=("$scratch")
trap 'rm -rf "${temporary[@]}"' EXIT
mkdir -p dist
for kind in "${kinds[@]}"; do "package_$kind"; done
