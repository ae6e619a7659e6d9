// What changes in a model other than by gradients, and must still reach every worker.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/members.h"
#include "gradpool/results.h"

namespace gradpool {

// The hyperparameters, the extras and which variables were edited. What rides with a push is shown
// only once its step has ended, so that all who hold one step are told the same.
//
// Not thread-safe. A call that fails changes nothing.
class Bulletin {
 public:
  // What a push brings.
  struct Riders {
    HyperparametersByGroup hyperparameters;
    HyperparametersByGroup scheduled;
    Extras extras;
  };

  // `spec` must outlive this.
  explicit Bulletin(const ModelSpec& spec);

  // Those that the step in progress will use, and the step for which each was last set.
  const HyperparametersByGroup& hyperparameters() const { return hyperparameters_; }
  const HyperparametersByGroup& set_at() const { return set_at_; }
  const Extras& extras() const { return extras_; }

  absl::Status Check(const Riders& riders, int64_t local_step) const;
  // For a push into `step` whose riders have passed Check.
  void Ride(Riders riders, int64_t local_step, int64_t step);
  void EndStep();

  // These are shown at once. `step` is the one in progress, if the values are meant for it.
  absl::Status SetHyperparameters(const HyperparametersByGroup& changes,
                                  std::optional<int64_t> step);
  // `extras` have passed ValidateExtras. They override those of the step's pushes so far.
  void Edit(const std::vector<std::string>& variables, Extras extras, const std::string& worker);
  // The buffers and extras that others than `worker` have edited since `revision`.
  std::vector<std::string> EditedBehind(const std::string& worker, uint64_t revision) const;
  // For a new incarnation. Drops the riders of the step in progress.
  void Reset(HyperparametersByGroup hyperparameters, HyperparametersByGroup set_at, Extras extras);

  uint64_t revision() const { return revision_; }
  // Without the epochs. With no revision, it is for a worker of another incarnation.
  News Since(std::optional<uint64_t> revision) const;

  GP_MEMBERS(spec, hyperparameters, set_at, riders, revision, shown, shown_set_at, extras,
             shown_revision, extra_revisions, variable_revisions, last_edits)

 private:
  struct LastEdit {
    uint64_t revision = 0;
    std::string worker;
    GP_MEMBERS(revision, worker)
  };

  // The riders' hyperparameters that no earlier word outranks.
  HyperparametersByGroup ChangesBy(const Riders& riders, int64_t local_step) const;
  void ShowHyperparameters();
  void Show(const std::vector<std::string>& variables, Extras extras);

  const ModelSpec& spec_;
  HyperparametersByGroup hyperparameters_;
  HyperparametersByGroup set_at_;
  Riders riders_;  // Of the step in progress. They have none that are scheduled.

  uint64_t revision_ = 0;
  HyperparametersByGroup shown_;
  HyperparametersByGroup shown_set_at_;
  Extras extras_;
  // The revisions at which each last changed.
  uint64_t shown_revision_ = 0;
  std::map<std::string, uint64_t> extra_revisions_;
  std::map<std::string, uint64_t> variable_revisions_;
  std::map<std::string, LastEdit> last_edits_;  // Of buffers and extras, which pushes also set.
};

}  // namespace gradpool
