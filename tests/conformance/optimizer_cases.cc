#include <nlohmann/json.hpp>

#include "base/status.h"
#include "spec/optimizer_kinds.h"
#include "tests/conformance/json_tensor.h"
#include "tests/conformance/server_cases.h"

namespace gradpool::conformance {
namespace {

using nlohmann::json;

std::string VariableName(size_t index) { return absl::StrFormat("v%d", index); }

absl::StatusOr<Optimizer> OptimizerOf(const json& one_case) {
  const OptimizerDescription* described =
      FindOptimizer(one_case.at("optimizer").get<std::string>());
  if (described == nullptr) return InvalidArgument("unknown optimizer");
  Optimizer optimizer = {described->kind};
  for (const auto& [name, value] : one_case.at("hyper").items()) {
    if (name == "betas") {
      optimizer.hyperparameters["beta1"] = value.at(0);
      optimizer.hyperparameters["beta2"] = value.at(1);
    } else {
      optimizer.hyperparameters[name] =
          value.is_boolean() ? value.get<bool>() : value.get<double>();
    }
  }
  return optimizer;
}

absl::Status RunStep(const json& step, int64_t number, const Model& model) {
  if (step.contains("lr")) GP_RETURN_IF_ERROR(model.SetHyperparameters({{"lr", step.at("lr")}}));
  NamedGradients gradients;
  for (size_t i = 0; i < step.at("gradients").size(); ++i) {
    const json& gradient = step.at("gradients")[i];
    if (!gradient.is_null()) gradients[VariableName(i)] = GradientFromJson(gradient);
  }
  GP_ASSIGN_OR_RETURN(const StepResult result, model.Step(gradients, number));

  double tolerance = 0;
  for (size_t i = 0; i < step.at("expect").size(); ++i) {
    const Tensor expected = TensorFromJson(step.at("expect")[i]);
    tolerance = expected.dtype() == DType::kFloat64 ? 1e-10 : 2e-5;
    GP_RETURN_IF_ERROR(WithContext(
        Compare(result.variables.at(VariableName(i)), expected, tolerance), VariableName(i)));
  }
  if (!step.contains("total_norm")) return absl::OkStatus();
  return WithContext(Compare(Tensor::Scalar(result.grad_norm),
                             Tensor::Scalar(step.at("total_norm").get<double>()), tolerance),
                     "total_norm");
}

}  // namespace

absl::Status RunOptimizerCase(const json& one_case, const Client& client, const std::string& name) {
  ModelSpec spec = {.settings = {.quorum = 1}};
  GP_ASSIGN_OR_RETURN(spec.optimizer, OptimizerOf(one_case));
  if (!one_case.at("max_norm").is_null()) spec.settings.max_norm = one_case.at("max_norm");
  for (size_t i = 0; i < one_case.at("variables").size(); ++i) {
    spec.variables[VariableName(i)] = TensorFromJson(one_case.at("variables")[i]);
  }
  GP_ASSIGN_OR_RETURN(const Model model, client.OpenModel(name, spec));
  int64_t number = 0;
  for (const json& step : one_case.at("steps")) {
    GP_RETURN_IF_ERROR(
        WithContext(RunStep(step, number, model), absl::StrFormat("step %d", number)));
    ++number;
  }
  return absl::OkStatus();
}

}  // namespace gradpool::conformance
