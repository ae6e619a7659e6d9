// One worker's side of the ledger, for one dataset. It makes no calls itself.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/threads/mutex.h"
#include "gradpool/loader.h"
#include "spec/dataset.h"
#include "spec/spans.h"

namespace gradpool::client {

// What the worker holds goes from unplanned to planned, delivered, drawn, in hand and pushed. The
// server may take back any that is not yet drawn. Loader describes the methods that it shares.
//
// Thread-safe.
class Feed {
 public:
  // The dataset is valid.
  Feed(std::string name, const Dataset& dataset) : name_(std::move(name)), dataset_(dataset) {}

  const std::string& name() const { return name_; }
  const Dataset& dataset() const { return dataset_; }
  int64_t epoch() const;
  void SetEpoch(int64_t epoch);
  void ReadAhead(int64_t pieces, int64_t readers, int64_t ranks);
  int64_t num_in_hand() const;

  // What to ask of TakeBatches, or no value while there are batches to come. `seen` is the worker's
  // latest result.
  struct Need {
    BatchRequest request;
    std::optional<Bookmark> unpushed;
  };
  std::optional<Need> NextNeed(const Bookmark& seen);
  // Fails if the loop can never get on.
  absl::StatusOr<Loader::Awaited::Outcome> Hear(const Need& need, BatchOutcome outcome,
                                                const BatchGrant& grant, const Bookmark& job);

  std::optional<Piece> Plan(int64_t reader);
  bool Deliver(const Span& span, int64_t count);
  std::optional<Batch> Draw();
  void Begin(uint64_t ticket);
  // Returns what to tell the server, if it holds anything back for this worker.
  std::optional<BatchRequest> PutBack(int64_t keep);

  // For when the gradients were discarded because `stale` batches of another dataset had gone
  // stale. If more than that are in hand here, the last has yet to be trained on, and stays.
  void DropHand(int64_t stale);

  // When the pass in progress last handed out a batch, in an order that all feeds share; or 0.
  uint64_t begun_at() const;
  // Takes the batches in hand for a push. No value if the push need say nothing of this dataset.
  // `begun_at` is the latest of the model's feeds: what was put back before it is not in the push.
  std::optional<BatchRequest> BeginPush(uint64_t begun_at);
  // `grant` is null if the push failed, and the next one then names its batches again, unless
  // another batch is handed out first.
  void EndPush(const BatchRequest& request, const BatchGrant* grant);
  // For batches that BeginPush took, and whose push is over or will never be made.
  void Release(const SpanSet& batches);
  // It is to ask for enough for so many steps.
  void Stock(int64_t steps);
  // For when the server no longer holds back what is not yet drawn.
  void DropQueue();

 private:
  SpanSet Kept() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  SpanSet Queued() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  BatchRequest Request(int64_t wanted) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  int64_t Wanted(int64_t until_push) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Receive(const BatchRequest& request, const BatchGrant& grant)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::optional<Span> NextOfFile(int64_t reader) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Those of the next Draw, as Loader::ReadAhead says, or none yet. Requires one that is whole.
  std::vector<Span> TakeWholes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // A full batch of one epoch's scraps, or nothing.
  SpanSet JoinScraps() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool HasLastScraps() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Free(const SpanSet& batches) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void EndPass() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Piece PieceOf(const Span& span) const;

  const std::string name_;
  const Dataset dataset_;

  mutable Mutex mu_;
  int64_t epoch_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_in_pass_ ABSL_GUARDED_BY(mu_) = false;
  bool has_drawn_ ABSL_GUARDED_BY(mu_) = false;      // In this pass.
  bool has_pushed_ ABSL_GUARDED_BY(mu_) = false;     // Batches, in this pass.
  bool was_cut_short_ ABSL_GUARDED_BY(mu_) = false;  // The last pass that trained on `epoch_`.
  uint64_t begun_at_ ABSL_GUARDED_BY(mu_) = 0;
  IntervalSet begun_ ABSL_GUARDED_BY(mu_);    // By the job, in any of its incarnations.
  IntervalSet counted_ ABSL_GUARDED_BY(mu_);  // The passes that ended so, under `job_`'s.
  Bookmark job_ ABSL_GUARDED_BY(mu_);
  int64_t newest_step_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t ahead_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t ranks_ ABSL_GUARDED_BY(mu_) = 1;
  int64_t per_push_ ABSL_GUARDED_BY(mu_) = 1;  // Batches in the last push that had any.
  int64_t stock_ ABSL_GUARDED_BY(mu_) = 1;
  int64_t restarts_ ABSL_GUARDED_BY(mu_) = 0;                // Stale hands since the last push.
  std::vector<Span> files_ ABSL_GUARDED_BY(mu_) = {Span()};  // All of each reader's.

  SpanSet unplanned_ ABSL_GUARDED_BY(mu_);
  SpanSet planned_ ABSL_GUARDED_BY(mu_);
  std::vector<Span> whole_ ABSL_GUARDED_BY(mu_);  // Delivered, and each a batch.
  SpanSet scraps_ ABSL_GUARDED_BY(mu_);           // Delivered, and each less than a batch.
  bool scraps_are_last_ ABSL_GUARDED_BY(mu_) = false;
  std::map<uint64_t, SpanSet> drawn_ ABSL_GUARDED_BY(mu_);  // By ticket.
  uint64_t last_ticket_ ABSL_GUARDED_BY(mu_) = 0;
  std::vector<SpanSet> hand_ ABSL_GUARDED_BY(mu_);
  std::optional<Bookmark> hand_trained_at_ ABSL_GUARDED_BY(mu_);
  SpanSet put_back_ ABSL_GUARDED_BY(mu_);  // Free, but a push that comes next names them.
  uint64_t put_back_at_ ABSL_GUARDED_BY(mu_) = 0;
  SpanSet pushing_ ABSL_GUARDED_BY(mu_);
  SpanSet absent_ ABSL_GUARDED_BY(mu_);  // The server has yet to hear of them.
};

// The batches that one push names. If it is dropped unsent, that counts as a push that failed.
struct Hand {
  Hand() = default;
  Hand(const Hand&) = delete;
  Hand& operator=(const Hand&) = delete;
  ~Hand() { End({}); }

  void End(const BatchGrants& grants);

  std::vector<std::pair<std::shared_ptr<Feed>, BatchRequest>> requests;
};

}  // namespace gradpool::client
