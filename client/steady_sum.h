// The gradients that a worker sums until the job has its target weight.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/backlog.h"
#include "client/lane.h"
#include "gradpool/model.h"

namespace gradpool::client {

// One handle's. Invariant: the sum has the gradients of exactly the batches in its stash, and both
// leave together. Thread-safe, but its calls to the server are made one at a time.
class SteadySum final : public Backlog {
 public:
  // Whether pushes must go through Offer.
  bool is_used() const { return has_target || !empty(); }

  // Adds the gradients, and pushes the sum unless `is_step` and the server wants more. No value if
  // it has only added them. Gradients that are refused leave the sum as it was, and a push that
  // fails loses it.
  absl::StatusOr<std::optional<std::vector<Answer>>> Offer(Handle& handle,
                                                           const NamedGradients& gradients,
                                                           int64_t local_step,
                                                           const PushOptions& options,
                                                           bool is_step);
  // For a worker that leaves. It does not wait for the step, and does nothing during another call.
  absl::Status PushLast(Handle& handle, const CallOptions& options);

  bool empty() const override { return is_empty_; }
  absl::Status Push(Handle& handle, const CallOptions& options) override;
  void PushWithNextStep() override { is_due_ = true; }

  std::atomic<bool> has_target = false;  // As the server last said.

 private:
  // One variable's or table's gradients, each times its weight, in the wide type.
  struct Terms {
    std::optional<Tensor> dense;
    std::vector<IndexedSlices> slices;
  };

  struct Sum {
    void Add(const ModelSpec& spec, const NamedGradients& gradients, const PushOptions& push);
    // The weighted means. Call it once.
    NamedGradients Finish();

    Bookmark computed_at;
    std::map<std::string, Terms> terms;
    NamedTensors buffers;                          // The latest values.
    std::map<std::string, double> metric_weights;  // Of the batches that had each.
    PushOptions options = {.weight = 0};           // Of the push to come.
    Stash stash;
  };

  absl::StatusOr<std::vector<Answer>> Send(Handle& handle, const PushOptions& last, bool is_step);
  absl::Status SendAlone(Handle& handle, const CallOptions& options, bool is_step);

  std::mutex mu_;  // Held during calls.
  std::unique_ptr<Sum> sum_;
  std::atomic<bool> is_empty_ = true;
  std::atomic<bool> is_due_ = false;
};

}  // namespace gradpool::client
