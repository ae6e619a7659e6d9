# shellcheck shell=bash
# ./run test [--sanitized|--full]

# Tests with the label "full" are too slow or too large for every change, and those with "rebuilds"
# compile gradpool again.
full=false
case ${1:-} in
  "") selection=(--label-exclude 'full|rebuilds') ;;
  --sanitized) selection=(--label-regex rebuilds --label-exclude full) ;;
  --full) full=true selection=() ;;
  *)
    echo "./run test: unknown option '$1'; there are --sanitized and --full" >&2
    exit 2
    ;;
esac

install_packages "${BUILD_PACKAGES[@]}" dataset-fashion-mnist wordnet-base curl etcd-client etcd-server fish zsh
# shellcheck source=scripts/python.sh
source scripts/python.sh
install_python_environment
# For tests/deploy. The machine's Docker engine, if it has one, is used as it is.
install_packages mmdebstrap openssl systemd
if ! docker info &>/dev/null; then
  echo "No Docker engine answers, so the container tests cannot run." >&2
elif ! { docker compose version || command -v docker-compose; } &>/dev/null; then
  install_packages docker-compose
fi
if $full; then install_packages qemu-user munge slurm-client slurmctld slurmd; fi
build

# Many tests spend their time waiting for a timeout or a process, and would leave a core idle.
ctest --test-dir build --parallel $((2 * JOBS)) --output-on-failure --no-tests=error "${selection[@]}"
