# shellcheck shell=bash
# What the project needs from the system, and how to get it.

# shellcheck disable=SC2034  # The other scripts use these.
BUILD_PACKAGES=(
  ccache cmake g++ lld ninja-build pkg-config
  libabsl-dev libcereal-dev libcli11-dev libgmock-dev libgrpc++-dev libgtest-dev libhwy-dev
  libopenblas-dev libprotobuf-dev nlohmann-json3-dev protobuf-compiler
  protobuf-compiler-grpc zlib1g-dev
  libspdlog-dev libssl-dev libtomlplusplus-dev libxxhash-dev prometheus-cpp-dev
)
CACHE_DIR=${XDG_CACHE_HOME:-$HOME/.cache}/gradpool

# Installs those of the Debian packages that are missing.
install_packages() {
  if [[ -n ${GRADPOOL_NO_INSTALL:-} ]]; then return; fi
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt-get. Install its equivalents of these Debian packages," >&2
    echo "then run again with GRADPOOL_NO_INSTALL=1:" >&2
    echo "  $*" >&2
    exit 1
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
      missing+=("$package")
    fi
  done
  if ((${#missing[@]} == 0)); then return; fi
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "There is no sudo here. As root, run: apt-get install ${missing[*]}" >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  "${apt[@]}" update >/dev/null || echo "apt-get update failed; trying the lists at hand" >&2
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Makes a virtual environment in $1 with the packages of the requirements file $2.
install_python_tools() {
  local venv=$1 requirements=$2
  if cmp -s "$requirements" "$venv/requirements.txt"; then return; fi
  install_packages python3 python3-venv
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$requirements"
  cp "$requirements" "$venv/requirements.txt"
}
