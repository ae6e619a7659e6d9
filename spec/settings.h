// The one description of a model's settings. Validation, comparison, the wire, checkpoints and the
// Python package all come from it.
#pragma once

#include "gradpool/spec.h"

namespace gradpool {

template <typename T>
struct Setting {
  // In gradpool.v1.Settings a duration's name ends in "_seconds".
  const char* name;
  T Settings::* member;
  const char* help;           // For Python, which adds the default.
  double least = 0;           // A duration's is in seconds.
  bool is_limit = false;      // It must be above `least`, and may be infinite.
  const char* none = "none";  // What users call the lack of a value.
};

// Calls `visit` with each Setting.
template <typename Visit>
void ForEachSetting(Visit visit) {
  using S = Settings;
  using Count = Setting<int64_t>;
  using MaybeCount = Setting<std::optional<int64_t>>;
  using Time = Setting<absl::Duration>;
  using MaybeTime = Setting<std::optional<absl::Duration>>;

  visit(MaybeCount{.name = "quorum",
                   .member = &S::quorum,
                   .help = "How many workers a step waits for. \"live\" is every lease holder but "
                           "`backups`, at least `min_quorum`, and at first `start_quorum`",
                   .least = 1,
                   .none = "live"});
  visit(Count{"backups", &S::backups, "How many lease holders a live quorum does without"});
  visit(Count{"min_quorum", &S::min_quorum, "The fewest workers in any step", 1});
  visit(Count{"start_quorum", &S::start_quorum, "The fewest in a live quorum's first step", 1});
  visit(MaybeTime{"deadline", &S::deadline,
                  "This long after a step's first gradient, `min_quorum` is enough"});
  visit(MaybeTime{"grace", &S::grace,
                  "How long a step that has its quorum still waits for other holders. With None, "
                  "a model with backups waits for those that are only a little slower"});
  visit(MaybeCount{"max_staleness", &S::max_staleness,
                   "How many steps old a gradient may be. None admits any age"});
  visit(Setting<double>{"staleness_discount", &S::staleness_discount,
                        "A gradient s steps old is multiplied by (1 + s) ** -staleness_discount"});
  visit(Setting<bool>{"repeat_pushes", &S::repeat_pushes,
                      "Counts pushes and not workers, and `step` does not wait"});
  visit(Time{"lease", &S::lease, "A worker that is not heard from for this long loses its lease",
             0.001});
  visit(Time{"max_idle", &S::max_idle,
             "A worker that keeps a step waiting for this long loses its lease", 0.001});
  visit(Setting<std::optional<double>>{.name = "max_norm",
                                       .member = &S::max_norm,
                                       .help = "Clips the step's gradient by its global norm",
                                       .is_limit = true});
  visit(MaybeTime{"start_wait", &S::start_wait,
                  "This long after the first gradient, `start_quorum` counts only the workers that "
                  "have connected, less `backups`"});
  visit(Setting<std::optional<double>>{
      .name = "target_weight",
      .member = &S::target_weight,
      .help = "A step is taken once its pushes weigh this much. `step` only sums its gradients "
              "until the job has enough",
      .is_limit = true});
}

// The type of a setting's value, when it has one.
template <typename T>
struct ValueType {
  using Type = T;
};
template <typename T>
struct ValueType<std::optional<T>> {
  using Type = T;
};
template <typename T>
using ValueTypeOf = typename ValueType<T>::Type;

}  // namespace gradpool
