# shellcheck shell=bash
# ./run bench [NAME...]

benchmarks=("$@")
if (($# == 0)); then benchmarks=(rounds shards tables autodiff); fi

install_packages "${BUILD_PACKAGES[@]}"
for name in "${benchmarks[@]}"; do
  case $name in
    rounds | tables)
      build "bench_$name"
      "build/bin/bench_$name"
      ;;
    shards)
      install_packages iproute2 python3
      build bench_rounds
      python3 bench/shards.py build/bin
      ;;
    autodiff)
      # shellcheck source=scripts/python.sh
      source scripts/python.sh
      install_python_environment
      build bench_autodiff
      build/venv/bin/python bench/autodiff.py build/bin/bench_autodiff
      ;;
    *)
      echo "./run bench: unknown benchmark '$name'; there are rounds, shards, tables and autodiff" >&2
      exit 2
      ;;
  esac
  echo
done
