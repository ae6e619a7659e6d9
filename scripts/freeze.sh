# shellcheck shell=bash
# ./run freeze: stores the image of proto/ with which `./run lint` requires it to stay compatible.

# shellcheck source=scripts/sources.sh
source scripts/sources.sh

# Only daemons speak these two.
"$TOOLS/bin/buf" build --exclude-source-info --exclude-path proto/gradpool/v1/cluster.proto \
  --exclude-path proto/gradpool/v1/etcd.proto \
  --output proto/frozen.binpb
