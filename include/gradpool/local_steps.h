// Local steps: a worker updates its own copy of the variables in any way, and now and then the
// server merges the workers' progress, as the gradient of a step of the model's optimizer.
//
//   LocalSteps local = model.OpenLocalSteps({.wait = false}).value();
//   while (const std::optional<Batch> batch = loader.Next().value()) {
//     Update(local.variables(), batch->indices);
//     if (!local.Step().ok()) ...
//   }
//   local.Close();
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/call_options.h"
#include "gradpool/results.h"

namespace gradpool {

namespace client {
class Merger;
}

// For a worker that keeps its variables elsewhere, as on a GPU. It is called only inside the
// methods of LocalSteps and of the model's loaders, on their thread.
class LocalVariables {
 public:
  virtual ~LocalVariables() = default;
  // The tensors need hold only until the next call.
  virtual absl::StatusOr<NamedTensors> Read(const std::vector<std::string>& names) = 0;
  // The tensors must not be modified.
  virtual absl::Status Write(const NamedTensors& values) = 0;

  // With the next two, a merge neither waits for a device nor computes on the caller's thread.

  struct Copy {
    NamedTensors values;               // Writable. They must last for as long as they are held.
    std::future<absl::Status> filled;  // Ready once they are what the variables were at the call.
  };
  // Begins to copy variables to the host. No value if they are to be read instead.
  virtual absl::StatusOr<std::optional<Copy>> BeginCopy(const std::vector<std::string>& /*names*/) {
    return std::nullopt;
  }
  // The last copy now has the job's values. Each of these variables is to become
  // (its value - its value at BeginCopy) + the job's.
  virtual absl::Status Rebase(const std::vector<std::string>& /*names*/) {
    return absl::UnimplementedError("LocalVariables that have BeginCopy need Rebase too");
  }
};

struct LocalOptions {
  // Local steps from one merge of a variable to its next. Give every worker the same.
  int64_t every = 8;
  // The variables are cut into so many fragments of about one size, which take turns.
  int64_t fragments = 1;
  // With `wait`: the local steps that are taken while a fragment travels. At most every /
  // fragments.
  int64_t overlap = 0;
  // If false, a merge is taken in whenever it arrives, and a slower worker sends after fewer steps.
  bool wait = true;

  // The variables that change here, by default all. The others are only received.
  std::optional<std::vector<std::string>> names;
  std::shared_ptr<LocalVariables> variables;  // By default LocalSteps::variables().
  CallOptions call;
};

struct LocalStepOptions {
  double weight = 1;  // Usually the size of the batch.
  Metrics metrics;
  CallOptions call;
};

// A worker keeps what it learns while a merge travels, and what a merge has gone on without. Its
// progress is given up, and those batches are dealt again, only if the job was restored or loaded,
// or a push was refused. After a timeout or an interruption the merge goes on, and a later call
// takes it in.
//
// Copies are the same. Use it, and the model's loaders, from one thread at a time.
class LocalSteps {
 public:
  // This worker's, to be updated in place. Empty if the options had `variables`.
  NamedTensors& variables() const;

  // Call it after each local update. It takes over the batches that are in hand, and sends and
  // receives what is due.
  absl::Status Step(const LocalStepOptions& options = {}) const;
  // Merges all that this worker has, and leaves the job's values in the variables. A loader does so
  // by itself at the end of an epoch.
  absl::Status Merge(const CallOptions& options = {}) const;
  // As Merge, and no merge then waits for this worker until its next Step.
  absl::Status Close(const CallOptions& options = {}) const;
  // Gives up what is not merged, and takes the job's values.
  absl::Status Reset(const CallOptions& options = {}) const;

  // The last merge that this worker has taken in, with no variables. Each fragment's is one step.
  Snapshot last_merge() const;
  // The local steps of all workers, over `start_quorum`. Between merges the others' are a guess.
  int64_t local_step() const;

 private:
  friend class Model;
  explicit LocalSteps(std::shared_ptr<client::Merger> merger) : merger_(std::move(merger)) {}
  std::shared_ptr<client::Merger> merger_;
};

}  // namespace gradpool
