// The half of a hosted model that lives on its strand.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "accumulator/reply_cache.h"
#include "base/runtime.h"
#include "base/threads/mutex.h"
#include "model/engine/parameters.h"
#include "model/engine/versions.h"

namespace gradpool {

// A copy of some of the model, and the memory that it counts as.
template <typename T>
struct Charged {
  T value;
  Charge charge;
};

struct TakenGradient : StepGradient {
  uint64_t incarnation = 0;
};

// Carries out on the parameters what has been decided, and publishes each step to readers.
// Use it from the strand, except where "any thread" is said.
class Store {
 public:
  struct Usage {
    std::map<std::string, int64_t> table_rows;
    uint64_t bytes = 0;
  };

  Store(std::shared_ptr<const ModelSpec> spec, NamedTensors values, Charge footprint,
        uint64_t incarnation, const Runtime& runtime);

  // For its checks, from any thread.
  const Parameters& parameters() const { return parameters_; }
  Usage usage() const;  // Any thread.

  // Whether a change was cut short by a lack of memory, after which nothing here may be used.
  bool is_torn() const { return is_changing_; }

  Reading Read() { return versions_->Read(); }

  std::shared_ptr<Parameters::Ending> BeginEnding(BundleSum sum, const Parameters::Update& update) {
    return parameters_.BeginEnding(std::move(sum), update);
  }
  // Ends the step. For a model with no optimizer it sets gradient(), and Assign ends the step.
  void Flush(Parameters::Ending& ending, int64_t count, std::optional<double> norm);
  TakenGradient gradient() const { return {gradient_, incarnation_}; }
  void Assign(NamedTensors values);
  void Edit(VariableEdit edit);

  void Load(Parameters::Loadable& state, int64_t step, uint64_t incarnation);

  absl::StatusOr<LookupResult> Lookup(const CallId& call, const NamedTensors& ids, bool create);
  absl::Status Import(const CallId& call, const std::string& table, const TableRows& rows);

  // These count what they copy even beyond the budget, in place of any `room` that was reserved.
  Charged<TableRows> Export(const Parameters::Export& what, Charge room = {}) const;
  Charged<ModelState> State(Charge room = {}) const;  // Without the hyperparameters.

  // As those of Parameters.
  Parameters::Tables Freeze(SavedModel& saved, Charge& charge);
  absl::Status Restore(SavedModel& saved);

 private:
  // Publish follows.
  void BeginChange();
  void Publish(StepSummary summary);
  void NoteUsage();

  const Runtime runtime_;
  const Charge footprint_;
  Parameters parameters_;
  const std::shared_ptr<Versions> versions_;
  bool is_changing_ = false;
  int64_t step_ = 0;
  uint64_t incarnation_;
  StepSummary summary_;  // Of the step that is published.
  StepGradient gradient_;
  ReplyCache<absl::Status> table_calls_;

  mutable Mutex mu_;  // Innermost.
  Usage usage_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
