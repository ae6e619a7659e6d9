# shellcheck shell=bash
# ./run freeze: stores the image of proto/ with which `./run lint` requires it to stay compatible.

# shellcheck source=scripts/sources.sh
source scripts/sources.sh

# Only shards speak cluster.proto, and those of a cluster are of one version.
"$TOOLS/bin/buf" build --exclude-source-info --exclude-path proto/gradpool/v1/cluster.proto \
  --output proto/frozen.binpb
