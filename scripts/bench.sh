# shellcheck shell=bash
# ./run bench [NAME...], or ./run bench NAME OPTION...

# shellcheck source=scripts/python.sh
source scripts/python.sh

BENCHMARKS=(rounds models links scaling kernels training ledger shards standbys mixed tables serving dlrm autodiff)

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

# The tests' PyTorch is for the CPU alone, so PyPI's goes in front of it.
use_torch_for_cuda() {
  if ! nvidia-smi >/dev/null 2>&1; then
    echo "./run bench gpu needs an NVIDIA GPU, and nvidia-smi finds none" >&2
    exit 1
  fi
  install_python_environment
  export PYTHONPATH=$PWD/build/cuda
  local check='import torch; assert torch.cuda.is_available(), "PyTorch cannot use the GPU"'
  if "$VENV/bin/python" -c "$check" 2>/dev/null; then return; fi
  echo "Installing PyTorch for CUDA into build/cuda" >&2
  install_into_python_environment --upgrade --target build/cuda torch
  "$VENV/bin/python" -c "$check"
}

# run_with_python SCRIPT [TARGET...]
run_with_python() {
  install_python_environment
  build gradpool python_package "${@:2}"
  "$VENV/bin/python" "$1" "${options[@]}"
}

names=()
while (($# > 0)) && [[ $1 != -* ]]; do
  if [[ " ${BENCHMARKS[*]} gpu " != *" $1 "* ]]; then
    if [[ ${names[*]} =~ ^(training|mixed)$ ]]; then break; fi # They take the names of cases.
    echo "./run bench: unknown benchmark '$1'; there are: ${BENCHMARKS[*]} gpu" >&2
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
    ledger | links | models | serving) run_with_python "bench/$name.py" ;;
    dlrm)
      install_python_environment
      PYTHONPATH=$("$VENV/bin/python" scripts/install_torchrec.py) run_with_python bench/dlrm.py
      ;;
    gpu)
      (
        use_torch_for_cuda
        build gradpool python_package
        "$VENV/bin/python" -m pytest --quiet tests/python/test_torch_{devices,transport}.py
        "$VENV/bin/python" bench/gpu.py "${options[@]}"
      )
      ;;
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
