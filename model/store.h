// The half of a hosted model that lives on its strand.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "accumulator/reply_cache.h"
#include "base/mutex.h"
#include "base/runtime.h"
#include "model/parameters.h"
#include "model/versions.h"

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

// Carries out on the parameters what HostedModel has decided, and publishes each step to readers.
// Use it from the strand, except where "any thread" is said.
class Store {
 public:
  Store(std::shared_ptr<const ModelSpec> spec, NamedTensors values, Charge footprint,
        uint64_t incarnation, Runtime runtime);

  // For its checks, from any thread.
  const Parameters& parameters() const { return parameters_; }
  std::map<std::string, int64_t> TableSizes() const;  // Any thread.

  Reading Read() { return versions_->Read(); }

  void Apply(BundleSum sum, int64_t count, const Parameters::Update& update);

  // For a model with no optimizer: Reduce sets gradient(), and Assign ends the step.
  void Reduce(BundleSum sum, int64_t count, const Parameters::Update& update);
  TakenGradient gradient() const { return {gradient_, incarnation_}; }
  void Assign(NamedTensors values);

  void Load(Parameters::Loadable& state, int64_t step, uint64_t incarnation);

  absl::StatusOr<LookupResult> Lookup(const CallId& call, const NamedTensors& ids, bool create);
  absl::Status Import(const CallId& call, const std::string& table, const TableRows& rows);
  absl::StatusOr<Charged<TableRows>> Export(const std::string& table, int64_t part, int64_t parts,
                                            bool with_state, Charge room) const;
  absl::StatusOr<Charged<ModelState>> State(HyperparametersByGroup hyperparameters,
                                            Charge room) const;

 private:
  void Publish(StepSummary summary);
  void NoteTableSizes();

  const Runtime runtime_;
  const Charge footprint_;
  Parameters parameters_;
  const std::shared_ptr<Versions> versions_;
  int64_t step_ = 0;
  uint64_t incarnation_;
  StepGradient gradient_;
  ReplyCache<absl::Status> table_calls_;

  mutable Mutex mu_;  // Innermost.
  std::map<std::string, int64_t> table_sizes_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
