// A row of the table of methods, which is in methods.h.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "model/hosted_model.h"

namespace gradpool::server {

class Call;
using CallPtr = std::shared_ptr<Call>;

// What a shard makes of its part of a call on a model's tensors.
struct Staged {
  using Decide = std::function<absl::Status(std::shared_ptr<Part>)>;

  Part part;
  // Runs on shard 0 alone, once the part has the findings of all shards. It is a handler.
  Decide decide;
  // It also runs for a preview, with shard 0's findings, and may spare the sender its payload.
  bool decides_previews = false;
  // For a definition: makes this shard's share of the model. Call it at most once.
  std::function<std::shared_ptr<HostedModel>(uint64_t identity)> create;
};

struct Method {
  enum Trait : unsigned {
    kChangesNothing = 1,                // Of what a checkpoint holds.
    kForReaders = 2 | kChangesNothing,  // The read-only token is enough.
    kRemembered = 4,     // A retry gets the first answer. Other calls are simply repeated.
    kWaits = 8,          // It may wait for other calls, and so counts towards --max-waiters.
    kBlocks = 16,        // It must stay off the threads that serve the network.
    kOnAnyShard = 32,    // Each shard answers for itself. Other whole calls are for shard 0.
    kDefines = 64,       // Its model need not exist.
    kUnconfirmed = 128,  // Its answer does not wait for a standby.
  };

  bool Is(Trait trait) const { return (traits & trait) == trait; }

  unsigned traits = 0;
  const std::string* model = nullptr;  // The name of the model that the call is on.

  // It has one of these two. A handler either fails, or sees to it that its call is answered.
  std::function<absl::Status(const CallPtr&)> handle;
  // Runs on every shard, and has no effect but to take memory. The checks are null for kDefines.
  std::function<absl::StatusOr<Staged>(const CallPtr&, const ModelChecks*)> stage;

  const char* denial = nullptr;  // What a reader is told it may not do. By default, the name.
};

}  // namespace gradpool::server
