// A model's pushes, as ConditionalAccumulator needs them.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/executor.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"

namespace gradpool {

// What one push adds to a step.
struct Bundle {
  std::string worker;
  NamedGradients gradients;
  double weight = 1;    // With 0 it adds nothing, and names no variable.
  double discount = 1;  // For staleness. It scales the gradients, and not the step's whole weight.
  Metrics metrics;
};

// The weighted sum of a step's bundles. Not thread-safe.
class BundleSum {
 public:
  void Add(Bundle bundle, bool closed);
  // What it holds beyond Parameters::Footprint::stored.
  size_t byte_size() const;
};

class BundleKind {
 public:
  using Gradient = Bundle;
  using Sum = BundleSum;

  // The spec's variables are outlines.
  BundleKind(std::shared_ptr<const ModelSpec> spec, Executor& executor);

  // The weight, the metrics, the names, and each gradient's kind and dtype.
  absl::Status CheckType(const Bundle& bundle) const;
  // Shapes, indices, and that every value is finite. Any two valid bundles can be added, so the
  // shape that it returns is empty.
  absl::StatusOr<Shape> Validate(const Bundle& bundle) const;
  Sum NewSum() const;
  static size_t ByteSize(const Bundle& bundle);
};

}  // namespace gradpool
