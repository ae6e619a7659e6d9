# shellcheck shell=bash
# ./run bench [NAME...], or ./run bench NAME OPTION...

# shellcheck source=scripts/python.sh
source scripts/python.sh

BENCHMARKS=(rounds models links scaling kernels training ledger shards standbys mixed tables autodiff)

# TensorFlow has an environment of its own, since its gRPC and protobuf clash with others.
install_tensorflow() {
  local folder=$PWD/build/tensorflow
  if [[ -f $folder/installed ]]; then return; fi
  echo "Installing TensorFlow into build/tensorflow" >&2
  rm -rf "$folder"
  if ! command -v micromamba >/dev/null ||
    ! micromamba create --quiet --yes --prefix "$folder" --override-channels \
      --channel conda-forge tensorflow-cpu >&2; then
    install_packages python3 python3-venv
    python3 -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check tensorflow-cpu
  fi
  touch "$folder/installed"
}

# run_with_python SCRIPT [TARGET...]
run_with_python() {
  install_python_environment
  build gradpool python_package "${@:2}"
  "$VENV/bin/python" "$1" "${options[@]}"
}

names=()
while (($# > 0)) && [[ $1 != -* ]]; do
  if [[ " ${BENCHMARKS[*]} " != *" $1 "* ]]; then
    if [[ ${names[*]} =~ ^(training|mixed)$ ]]; then break; fi # They take the names of cases.
    echo "./run bench: unknown benchmark '$1'; there are: ${BENCHMARKS[*]}" >&2
    exit 2
  fi
  names+=("$1")
  shift
done
options=("$@")
if ((${#options[@]} > 0 && ${#names[@]} != 1)); then
  echo "./run bench: options follow the name of one benchmark: ${BENCHMARKS[*]}" >&2
  exit 2
fi
if ((${#names[@]} == 0)); then names=("${BENCHMARKS[@]}"); fi

install_packages "${BUILD_PACKAGES[@]}" iproute2 python3
for name in "${names[@]}"; do
  case $name in
    rounds)
      install_tensorflow
      run_with_python bench/compare.py bench_rounds
      ;;
    scaling) run_with_python bench/scaling.py bench_rounds ;;
    training)
      install_packages dataset-fashion-mnist
      run_with_python bench/training.py fashion_mnist_demo
      ;;
    mixed)
      install_packages wordnet-base
      run_with_python bench/mixed.py
      ;;
    ledger | links | models) run_with_python "bench/$name.py" ;;
    standbys)
      install_packages etcd-server
      run_with_python bench/standbys.py
      ;;
    kernels | tables)
      build "bench_$name"
      "build/bin/bench_$name" "${options[@]}"
      ;;
    shards)
      build gradpool bench_rounds
      python3 bench/shards.py build/bin
      ;;
    autodiff)
      install_python_environment
      build bench_autodiff
      "$VENV/bin/python" bench/autodiff.py build/bin/bench_autodiff "${options[@]}"
      ;;
  esac
  echo
done
