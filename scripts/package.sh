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

# For the python3 on the PATH. It carries its libraries.
package_wheel() {
  install_packages python3-dev
  local tools=$CACHE_DIR/package-tools
  install_python_tools "$tools" scripts/package-requirements.txt

  # With the same compiler, and a folder as deep as build/, ccache knows what was compiled there.
  export CXX=${CXX:-c++}
  local options=(--config-setting build-dir=build-wheel)
  temporary+=(build-wheel)
  if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
  if [[ ${CI:-} == true ]]; then options+=(--config-setting cmake.define.GRADPOOL_WERROR=ON); fi
  CMAKE_BUILD_PARALLEL_LEVEL=$JOBS "$tools/bin/python" -m build --wheel --outdir "$scratch" "${options[@]}" . >&2

  # This checks that the wheel needs no library but those of any Linux, and tags it accordingly.
  rm -f dist/gradpool-*.whl
  PATH=$tools/bin:$PATH auditwheel repair --wheel-dir dist "$scratch"/*.whl >&2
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
