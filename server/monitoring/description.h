#pragma once

#include "gradpool/results.h"
#include "server/daemon.h"

namespace gradpool::server {

// This shard alone, which is the one entry of `shards`. Of a model, a follower knows only its
// share's memory and rows.
ServerInfo DescribeShard(const Daemon& daemon);

}  // namespace gradpool::server
