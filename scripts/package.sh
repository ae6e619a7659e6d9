# shellcheck shell=bash
# ./run package: a wheel in dist/, for the python3 on the PATH, that carries its libraries.

install_packages "${BUILD_PACKAGES[@]}" python3-dev
tools=$CACHE_DIR/package-tools
install_python_tools "$tools" scripts/package-requirements.txt

scratch=$(mktemp -d)
# With the same compiler, and a folder as deep as build/, ccache knows what was compiled there.
export CXX=${CXX:-c++}
options=(--config-setting build-dir=build-wheel)
if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
if [[ ${CI:-} == true ]]; then options+=(--config-setting cmake.define.GRADPOOL_WERROR=ON); fi
trap 'rm -rf "$scratch" build-wheel' EXIT
CMAKE_BUILD_PARALLEL_LEVEL=$JOBS "$tools/bin/python" -m build --wheel --outdir "$scratch" "${options[@]}" . >&2

# This checks that the wheel needs no library but those of any Linux, and tags it accordingly.
rm -f dist/gradpool-*.whl
PATH=$tools/bin:$PATH auditwheel repair --wheel-dir dist "$scratch"/*.whl >&2
ls dist/gradpool-*.whl
