// Parameters with what a model would put around them, less workers and time.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "model/engine/parameters.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"
#include "tests/support/matchers.h"

namespace gradpool::test {

struct Learner {
  explicit Learner(const ModelSpec& model, Executor& executor = InlineExecutor(),
                   uint64_t memory = uint64_t{1} << 32)
      : spec(Checked(model)),
        budget(std::make_shared<MemoryBudget>(memory)),
        kind(spec, executor),
        parameters(spec, model.variables, executor, *budget),
        update{0, HyperparametersOf(model), model.settings.max_norm} {}

  static std::shared_ptr<const ModelSpec> Checked(const ModelSpec& model) {
    Must(Validate(model));
    return std::make_shared<ModelSpec>(model);
  }

  BundleSum Sum(std::vector<Bundle> bundles) const {
    BundleSum sum = kind.NewSum();
    for (Bundle& bundle : bundles) {
      Must(kind.CheckType(bundle));
      Must(kind.Validate(bundle));
      const bool closed = &bundle == &bundles.back();
      sum.Add(std::move(bundle), closed);
    }
    return sum;
  }

  StepSummary StepWith(std::vector<Bundle> bundles) {
    StepSummary summary =
        parameters.Apply(*parameters.BeginEnding(Sum(std::move(bundles)), update));
    ++update.step;
    return summary;
  }
  StepSummary Step(NamedGradients gradients) { return StepWith({{"a", std::move(gradients)}}); }

  void Set(const Hyperparameters& values, const std::string& group = "") {
    update.hyperparameters =
        Must(ChangeHyperparameters(*spec, update.hyperparameters, {{group, values}}));
  }

  const Tensor& variable(const std::string& name) const { return parameters.variables().at(name); }
  std::vector<double> operator[](const std::string& name) const {
    return variable(name).ToDoubles();
  }

  ModelState State() const {
    ModelState state = parameters.State();
    state.step = update.step;
    return state;
  }
  void Load(const ModelState& state) {
    parameters.Load(*Must(parameters.Prepare(state)));
    update.step = state.step;
  }

  std::shared_ptr<const ModelSpec> spec;
  std::shared_ptr<MemoryBudget> budget;
  BundleKind kind;
  Parameters parameters;
  Parameters::Update update;
};

// Slices whose rows have one element each, as a table of dim 1 takes them.
inline IndexedSlices Column(const std::vector<int64_t>& ids, const std::vector<float>& values) {
  return {Ids(ids), Floats(values).Reshape({static_cast<int64_t>(values.size()), 1})};
}

// Values in (-1, 1) that depend only on the seed.
inline Tensor Noise(const Shape& shape, uint64_t seed, DType dtype = DType::kFloat32) {
  Tensor noise = Tensor::Uninitialized(DType::kFloat32, shape);
  uint64_t state = Scramble(seed + 1);
  for (float& value : noise.mutable_values<float>()) {
    value = static_cast<float>(static_cast<int32_t>(Scramble(++state))) * 0x1p-31F;
  }
  return noise.Cast(dtype);
}

}  // namespace gradpool::test
