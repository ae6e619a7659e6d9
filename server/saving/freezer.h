// One shard's part of a checkpoint, from the moment that it is taken until it is on disk.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <string>

#include "accumulator/saved.h"
#include "checkpoint/folder.h"
#include "model/engine/engine.h"
#include "server/saving/waiting.h"

namespace gradpool::server {

// Not thread-safe, but the callbacks that it gives out may run on any thread, and outlive it.
class Freezer {
 public:
  Engine::OnFrozen Expect(const std::string& model);
  // Its callback will not run after all.
  void Forget(const std::string& model) { models_.erase(model); }
  std::function<void(SavedAccumulator)> ExpectAccumulator(const std::string& name);

  // Waits for the callbacks, and writes what they were given. Returns the receipt. Call it once.
  absl::StatusOr<std::string> Write(checkpoint::Folder& folder, int64_t number,
                                    const KeepWaiting& keep_waiting);

 private:
  std::map<std::string, std::future<absl::StatusOr<FrozenModel>>> models_;
  std::map<std::string, std::future<absl::StatusOr<SavedAccumulator>>> accumulators_;
};

}  // namespace gradpool::server
