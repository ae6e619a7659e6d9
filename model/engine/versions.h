// The variables as readers see them.
#pragma once

#include <cstdint>
#include <memory>

#include "base/memory/loan.h"
#include "base/memory/memory_budget.h"
#include "base/threads/mutex.h"
#include "gradpool/results.h"
#include "model/engine/changes.h"

namespace gradpool {

struct Version : StepSummary {
  int64_t step = 0;
  NamedTensors variables;
  uint64_t incarnation = 0;
  std::optional<Changes> changes;  // From the step before, if a push has asked for them.
};

// A read in progress. `version` is for the callback that receives it: copy out what is small, note
// where the elements lie, let go, and read them later under `loan`.
struct Reading {
  std::shared_ptr<const Version> version;
  Loan loan;
};

// Lets a step go ahead without waiting for readers, and a reader without waiting for another.
//
// Readers may hold on to the current version. If it is then replaced, it is charged to the budget
// until the last of them is done. When one more such version would leave no room for a push,
// readers get only brief grips, and lose their loan at the next step.
//
// Thread-safe. Create it with std::make_shared.
class Versions : public std::enable_shared_from_this<Versions> {
 public:
  explicit Versions(MemoryBudget& budget) : budget_(budget) {}

  // Lets go of the current variables, so that those which no reader holds can be changed in place.
  // Publish must follow before the next Read.
  void Withdraw();
  // Gives `version` these variables, which have the same names every time.
  void Publish(Version version, const NamedTensors& variables);

  Reading Read();

 private:
  struct Kept : Version {
    uint64_t bytes = 0;
    std::weak_ptr<const void> lasting_hold;  // The one that all its readers share.
    Charge charge;
  };

  Grip GripOn(const std::weak_ptr<Kept>& wanted);

  MemoryBudget& budget_;
  // The names of a version that nobody held, with no tensors, to save building them again. Only
  // Withdraw and Publish use it, and they are called in turn.
  NamedTensors spare_;

  Mutex mu_;
  std::shared_ptr<Kept> current_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
