// One shard's share of a model's tensors.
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

struct TakenGradient : StepGradient {
  uint64_t incarnation = 0;
};

// The parameters at a step, and the versions of them that readers hold. Use it from the engine's
// strand, except where "any thread" is said.
class Share {
 public:
  struct Usage {
    std::map<std::string, int64_t> table_rows;
    uint64_t bytes = 0;
  };

  // What a standby needs besides what a checkpoint holds.
  struct Unsaved {
    uint64_t incarnation = 0;
    StepSummary summary;
    StepGradient gradient;
    std::optional<Parameters::Reduced> reduced;
    ReplyCache<absl::Status> table_calls;
    std::map<std::string, EmbeddingTable::Unsaved> tables;
  };

  Share(std::shared_ptr<const ModelSpec> spec, NamedTensors values, Charge footprint,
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

  absl::StatusOr<LookupResult> Lookup(const CallId& call, const NamedTensors& ids,
                                      LookupRules rules,
                                      Parameters::Allocate allocate = Tensor::Uninitialized);
  absl::Status Import(const CallId& call, const std::string& table, const TableRows& rows);
  absl::Status Delete(const CallId& call, const std::string& table, const Tensor& ids);

  ModelState State() const;  // A copy of the step and the tensors.

  // As those of Parameters.
  Parameters::Tables Freeze(SavedModel& saved, Charge& charge, SnapshotFor whom);
  absl::Status Restore(SavedModel& saved);
  absl::Status RestoreBatch(const std::string& table, const TableRows& rows, bool has_room = false);
  void SetDate(int64_t date) { parameters_.SetDate(date); }
  void Tend(const std::map<std::string, Table>& options);
  void KeepToMaxRows();

  Unsaved unsaved() const;
  void RestoreUnsaved(Unsaved unsaved);  // After Restore.

 private:
  // Publish follows.
  void BeginChange();
  void Publish(StepSummary summary, std::optional<Changes> changes = std::nullopt);
  void NoteUsage();
  // A retry gets the first answer, and changes nothing.
  absl::Status ChangeRowsOnce(const CallId& call, absl::FunctionRef<absl::Status()> change);

  const Runtime runtime_;
  const Charge footprint_;
  Charge changes_;  // Of the version that is published.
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
