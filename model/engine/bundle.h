// A model's pushes, as ConditionalAccumulator needs them.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/threads/executor.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"
#include "model/engine/gradient_sum.h"
#include "model/health/push_size.h"
#include "model/layout.h"

namespace gradpool {

// What one push adds to a step.
struct Bundle {
  std::string worker;
  NamedGradients gradients;
  double weight = 1;    // With 0 it adds nothing, names no variable, and may hold NaN.
  double discount = 1;  // For staleness. It scales the gradients, and not the step's whole weight.
  Metrics metrics;
  bool is_rounded = false;  // Gradients of float32 variables and tables may be in 16 bits.
  // Its borrowed tensors cost the server no memory, and stay as they are until the step ends.
  bool is_lent = false;
  PushSize size;        // As BundleKind::Validate has measured it.
  uint64_t growth = 0;  // As Engine::ReserveGrowth has estimated it.
};

// The bytes of a push with a dense gradient for every variable. It saturates.
uint64_t DensePushBytes(const ModelSpec& spec);
// The bytes of the pushes that a deterministic model is sure to keep for a step; otherwise 0.
uint64_t KeptPushBytes(const ModelSpec& spec);

// Some of a step's bundles, in as few bytes as they can be sent in. Nobody writes to its tensors.
struct CopiedSum {
  struct Terms {
    std::optional<Tensor> dense;
    double scale = 1;  // Of `dense`.
    std::optional<IndexedSlices> sparse;
    double weight = 0;
  };
  struct Mean {
    double value = 0;
    double weight = 0;
  };

  std::vector<Terms> gradients;  // By their numbers in the layout, or none.
  double weight = 0;
  std::map<std::string, Mean> metrics;
  std::vector<Bundle> kept;  // A deterministic model's, if the step may have others.
};

// The weighted sum of a step's bundles. Not thread-safe.
class BundleSum {
 public:
  struct Totals {
    std::vector<GradientSum> gradients;  // By their numbers in the layout.
    StepSummary summary;                 // The weight and the metrics.
  };

  BundleSum(std::shared_ptr<const Layout> layout, Executor& executor);

  // The bundle has passed BundleKind's checks. Unless `closed`, the sum then holds no memory that
  // is borrowed, or that byte_size and the footprint leave out, except for what is lent. Once
  // `closed`, it stays so.
  void Add(Bundle bundle, bool closed);
  // Forgets what the bundles so far have brought for a buffer.
  void Forget(const std::string& buffer);
  // What it holds beyond Parameters::Footprint::stored.
  size_t byte_size() const;
  // Call it once. Totals that are `steady` hold nothing that is lent or borrowed, and so read the
  // same every time.
  Totals Finish(bool steady);

  // In place of Finish. Sums that are given the same copies, in one sequence, have the same bits.
  CopiedSum Copy(bool is_whole_step) &&;
  void Add(CopiedSum copied);

 private:
  using Mean = CopiedSum::Mean;

  void Keep(Bundle bundle, bool closed);
  void AddTerms(Bundle& bundle);
  void Settle(size_t bundle_bytes);
  // Folds the sums in `unfolded_`. If `adopt`, a lone term that is exclusive stays as it is.
  void Fold(bool adopt);

  std::shared_ptr<const Layout> layout_;
  Executor* executor_;
  std::vector<GradientSum> gradients_;  // Empty until the first term.
  std::vector<DenseSum*> unfolded_;     // Those with terms that are not to be kept.
  std::vector<size_t> sparse_;          // The numbers of those that have slices.
  double weight_ = 0;
  std::map<std::string, Mean> metrics_;

  // In deterministic mode nothing is added until Finish.
  std::multimap<std::string, Bundle> kept_;  // By worker.
  size_t kept_bytes_ = 0;
};

class BundleKind {
 public:
  using Gradient = Bundle;
  using Sum = BundleSum;

  // The spec's variables are outlines.
  BundleKind(std::shared_ptr<const ModelSpec> spec, Executor& executor);
  BundleKind(std::shared_ptr<const Layout> layout, Executor& executor);

  // The weight, the metrics, the names, and each gradient's kind and dtype.
  absl::Status CheckType(const Bundle& bundle) const;
  // Shapes, indices, and that every value is finite. Any two valid bundles can be added, so the
  // shape that it returns is empty. Sets the bundle's size.
  absl::StatusOr<Shape> Validate(Bundle& bundle) const;
  Sum NewSum() const;
  static size_t ByteSize(const Bundle& bundle);

 private:
  std::shared_ptr<const Layout> layout_;
  Executor* executor_;
};

}  // namespace gradpool
