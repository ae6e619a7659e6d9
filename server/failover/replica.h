// A shard's confirmed state.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/failover/world.h"

namespace gradpool::failover {

// An entry that is not yet applied, with what only the primary that made it has.
struct Pending {
  // Answers the calls that waited for it.
  void Fail(const absl::Status& reason);

  Entry entry;
  int unprepared = 0;                        // Tensors that are still being computed for it.
  std::vector<std::shared_ptr<Part>> parts;  // For each order, and perhaps null.
  std::shared_ptr<Engine> engine;            // Of a model that is created.
  std::function<void(const absl::Status&)> done;
};

// An image whose tables' rows are yet to be read.
struct FrozenImage {
  ObjectImage image;
  FrozenModel tables;
};

// What the confirmed entries have led to. A primary and its standby each have one, and apply the
// same entries to it.
//
// The primary's registry runs ahead of it: a model there has the replica's engine and a coordinator
// of its own, and an accumulator there is a second one. A failover throws those away, and revives
// them from here.
class Replica {
 public:
  using OnImage = std::function<void(absl::StatusOr<FrozenImage>)>;

  explicit Replica(const Desk& desk) : desk_(desk) {}

  // Names the cluster's history since it was last restored. 0 while the replica is not whole.
  uint64_t lineage = 0;
  server::Registry::Answers answers;

  void Clear(const absl::Status& reason);
  // For what has been read from a checkpoint, and is in no registry.
  void Install(const server::Objects& objects);
  // A failure leaves the replica of no use.
  absl::Status Apply(Pending& pending);
  void DropDrafts();

  // For every engine that is to become part of the replica.
  Sharding ShardingOf(uint64_t model);
  // The squares that steps are waiting with, by model: each once, and again after RetellSquares.
  std::map<uint64_t, double> TakeSquares() { return std::exchange(untold_, {}); }
  void RetellSquares();

  // Whether entries are confirmed faster than their arithmetic is done.
  bool is_behind() const;

  // ---- Images ----

  // Of each object as it is now. The callbacks run on the member's thread. Returns their number.
  size_t TakeImages(const OnImage& on_image);
  // Of an object that has not been changed since `coordinator` was packed.
  void TakeImage(ObjectImage image, const std::shared_ptr<Engine>& engine, OnImage done) const;
  void TakeImage(ObjectImage image, const server::Hosted& accumulator, OnImage done) const;

  // The engine may be given, by the primary that has made it.
  absl::Status Add(ObjectImage image, std::shared_ptr<Engine> engine = nullptr);
  void AddRows(letter::ImageOfRows rows, std::function<void()> done);

  // Makes what a registry is to hold. `done` runs on the member's thread, perhaps at once.
  void Revive(std::function<void(server::Registry::Entries)> done);

 private:
  struct Kept {
    uint64_t identity = 0;
    CallId creator;
    std::optional<server::Hosted> accumulator;
    std::shared_ptr<Engine> engine;
    std::optional<Coordinator> coordinator;  // On shard 0.

    // A step that clips waits for its Norm entry, which may also come first.
    int64_t norms_owed = 0;
    int64_t norms_to_skip = 0;
    std::deque<double> norms;
    std::function<void(double)> awaits_norm;
    double squares = 0;
  };

  Kept* Find(uint64_t identity);
  Kept& Replace(const std::string& name, uint64_t identity);
  void Remove(uint64_t identity, const absl::Status& reason);
  absl::Status Apply(Entry::Decided& decided, Pending& pending, Kept& model);
  Part SetAside(Cargo::SetAside what, const std::shared_ptr<Engine>& source);
  absl::Status Create(Entry::Created& created, std::shared_ptr<Engine> engine);
  void ResumeIfNormIsKnown(Kept& model);

  const Desk& desk_;
  std::map<std::string, Kept> objects_;
  absl::flat_hash_map<uint64_t, std::string> names_;  // By identity.
  std::map<uint64_t, std::weak_ptr<Engine>>
      sources_;  // Of each SetAside since the last warm start.
  std::map<uint64_t, double> untold_;
  int64_t awaiting_norms_ = 0;
  int64_t unfinished_ = 0;  // Entries whose arithmetic is still queued.
};

// Calls `body` with the dense or the sparse accumulator.
template <typename Body>
void VisitAccumulator(const server::Hosted& hosted, Body body) {
  const auto* dense = std::get_if<std::shared_ptr<HostedDense>>(&hosted);
  dense != nullptr ? body(**dense) : body(*std::get<std::shared_ptr<HostedSparse>>(hosted));
}

}  // namespace gradpool::failover
