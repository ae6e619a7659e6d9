# shellcheck shell=bash
# build/venv: the environment in which the Python package is built, tested and type-checked.

VENV=$PWD/build/venv

# Once it exists, every build in build/ includes the package, which it imports from there.
install_python_environment() {
  local requirements
  requirements=$(cat tests/python/{,framework-}requirements.txt)
  if cmp -s - "$VENV/requirements.txt" <<<"$requirements"; then return; fi
  if ! "$VENV/bin/python" -c 'import torch' 2>/dev/null; then
    echo "Installing PyTorch into build/venv" >&2
    rm -rf "$VENV"
    install_torch_from_conda_forge || install_torch_from_pypi
  fi
  install_into_python_environment -r tests/python/requirements.txt \
    -r tests/python/framework-requirements.txt
  local site
  site=$("$VENV/bin/python" -c 'import site; print(site.getsitepackages()[0])')
  realpath --canonicalize-missing --relative-to="$site" build/python >"$site/gradpool.pth"
  ln -sf ../../bin/gradpool "$VENV/bin/gradpool"
  echo "$requirements" >"$VENV/requirements.txt"
}

install_into_python_environment() {
  PIP_ROOT_USER_ACTION=ignore "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# This build is for the CPU alone. PyPI's brings gigabytes of CUDA.
install_torch_from_conda_forge() {
  command -v micromamba >/dev/null &&
    micromamba create --quiet --yes --prefix "$VENV" --override-channels --channel conda-forge \
      python=3.11 pip numpy pytorch-cpu >&2
}

install_torch_from_pypi() {
  install_packages python3 python3-dev python3-venv
  python3 -m venv --clear "$VENV"
  install_into_python_environment numpy torch
}
