#include <chrono>
#include <future>
#include <map>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "tests/conformance/json_tensor.h"
#include "tests/conformance/server_cases.h"
#include "tests/support/eventually.h"

namespace gradpool::conformance {
namespace {

using nlohmann::json;

double ToleranceOf(DType dtype) {
  return dtype == DType::kFloat32 ? 1e-5 : dtype == DType::kFloat64 ? 1e-12 : 0;
}

absl::Status Expect(const Tensor& actual, const json& expected) {
  const Tensor wanted = TensorFromJson(expected);
  return Compare(actual, wanted, ToleranceOf(wanted.dtype()));
}

absl::Status Expect(const IndexedSlices& actual, const json& expected) {
  const IndexedSlices wanted = SlicesFromJson(expected);
  GP_RETURN_IF_ERROR(WithContext(Compare(actual.indices, wanted.indices, 0), "indices"));
  if (actual.dense_shape != wanted.dense_shape) {
    return FailedPrecondition("dense_shape is %s, not %s",
                              ToString(actual.dense_shape.value_or(Shape())),
                              ToString(wanted.dense_shape.value_or(Shape())));
  }
  return Expect(actual.values, expected.at("values"));
}

// Plays one case's steps on an accumulator of G.
template <typename G>
class Script {
 public:
  explicit Script(BasicAccumulator<G> accumulator) : accumulator_(std::move(accumulator)) {}
  ~Script() { abandoned_ = true; }

  absl::Status Play(const json& steps) {
    for (size_t i = 0; i < steps.size(); ++i) {
      const std::string context = absl::StrFormat("step %d (%s)", i, steps[i].value("op", ""));
      const absl::Status status = Do(steps[i]);
      const std::string wanted = steps[i].value("error", "OK");
      if (absl::StatusCodeToString(status.code()) == wanted) continue;
      return FailedPrecondition("%s: expected %s, got %s", context, wanted, status.ToString());
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Do(const json& step) {
    const std::string op = step.at("op");
    if (op == "apply") {
      const G gradient = std::get<G>(GradientFromJson(step.at("gradient")));
      return accumulator_.Apply(gradient, step.at("local_step")).status();
    }
    if (op == "set_global_step") return accumulator_.SetGlobalStep(step.at("step"));
    if (op == "num_accumulated") {
      GP_ASSIGN_OR_RETURN(const AccumulatorInfo info, accumulator_.Info());
      if (info.num_accumulated == step.at("expect")) return absl::OkStatus();
      return FailedPrecondition("the count is %d", info.num_accumulated);
    }
    if (op == "take") {
      CallOptions options;
      if (step.value("error", "") == "DEADLINE_EXCEEDED") options.timeout = absl::Milliseconds(20);
      return Check(accumulator_.Take(step.at("num_required"), options), step);
    }
    if (op == "start_take") return StartTake(step.at("id"), step.at("num_required"));
    if (op == "check_pending") return CheckPending(step.at("id"));
    if (op == "finish_take") return Check(takes_.at(step.at("id")).get(), step);
    return absl::UnimplementedError("unknown op");
  }

  static absl::Status Check(const absl::StatusOr<G>& taken, const json& step) {
    if (!taken.ok() || !step.contains("expect")) return taken.status();
    return Expect(*taken, step.at("expect"));
  }

  static bool IsDone(const std::future<absl::StatusOr<G>>& take) {
    return !take.valid() || take.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  // Waits until each started take is either in the server's queue or has returned.
  void Settle() {
    test::WaitUntil("the takes have settled", [&] {
      const int64_t unfinished =
          std::ranges::count_if(takes_, [](const auto& take) { return !IsDone(take.second); });
      return accumulator_.Info().value().num_waiting == unfinished;
    });
  }

  absl::Status StartTake(int id, int64_t num_required) {
    Settle();
    takes_[id] =
        accumulator_.TakeAsync(num_required, {.interrupted = [&] { return !!abandoned_; }});
    Settle();
    return absl::OkStatus();
  }

  absl::Status CheckPending(int id) {
    Settle();
    return IsDone(takes_.at(id)) ? FailedPrecondition("the take has completed") : absl::OkStatus();
  }

  BasicAccumulator<G> accumulator_;
  std::atomic<bool> abandoned_ = false;
  std::map<int, std::future<absl::StatusOr<G>>> takes_;
};

}  // namespace

absl::Status RunAccumulatorCase(const json& one_case, const Client& client,
                                const std::string& name) {
  const json& declared = one_case.at("accumulator");
  AccumulatorSpec spec;
  GP_ASSIGN_OR_RETURN(spec.dtype, ParseDType(declared.at("dtype").get<std::string>()));
  spec.reduction = declared.at("reduction") == "SUM" ? Reduction::kSum : Reduction::kMean;
  if (!declared.at("shape").is_null()) {
    const std::vector<int64_t> dims = declared.at("shape");
    spec.shape = Shape(dims.begin(), dims.end());
  }
  if (declared.at("kind") == "sparse") {
    GP_ASSIGN_OR_RETURN(const auto accumulator, client.OpenSparseAccumulator(name, spec));
    return Script(accumulator).Play(one_case.at("steps"));
  }
  GP_ASSIGN_OR_RETURN(const auto accumulator, client.OpenAccumulator(name, spec));
  return Script(accumulator).Play(one_case.at("steps"));
}

}  // namespace gradpool::conformance
