#!/usr/bin/env bash
# Runs a command with prometheus and promtool on the PATH. If the system lacks them, Debian's
# package is unpacked into the cache, because installing it would start a service.
set -euo pipefail

# shellcheck source=scripts/install.sh
source "$(dirname "${BASH_SOURCE[0]}")/install.sh"

unpack() {
  local scratch
  scratch=$(mktemp -d "$CACHE_DIR/prometheus.XXXXXX")
  # With lists of its own, apt needs neither root nor an earlier update.
  local apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
    -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$scratch/lists/partial" "$scratch/cache"
  (cd "$scratch" && { "${apt[@]}" update || true; } && "${apt[@]}" download prometheus)
  dpkg-deb --extract "$scratch"/prometheus_*.deb "$scratch/root"
  mv "$scratch/root/usr/bin" "$CACHE_DIR/prometheus"
  rm -rf "$scratch"
}

if ! command -v prometheus >/dev/null || ! command -v promtool >/dev/null; then
  if [[ -z ${GRADPOOL_NO_INSTALL:-} ]]; then
    mkdir -p "$CACHE_DIR"
    exec 9>"$CACHE_DIR/prometheus.lock"
    flock 9
    if [[ ! -d $CACHE_DIR/prometheus ]]; then unpack >&2; fi
    exec 9>&-
  fi
  PATH=$CACHE_DIR/prometheus:$PATH
fi
exec "$@"
