#include "bench/rounds/rounds.h"
#include "gradpool/client.h"

namespace gradpool::bench {

double RunGradpoolWorker(const Job& job, const std::string& address) {
  const Model model =
      Connect(address)
          .value()
          .OpenModel("rounds", {.variables = {{"w", Tensor::Zeros(DType::kFloat32, {job.floats})}},
                                .optimizer = Sgd{.lr = 1},
                                .reduction = Reduction::kSum,
                                .settings = {.quorum = job.workers}})
          .value();
  const NamedGradients ones = {{"w", Tensor::Full(DType::kFloat32, {job.floats}, 1)}};
  int64_t step = 0;
  return TimeRounds(job, [&] {
    const StepResult result = model.Step(ones, step).value();
    step = result.step;
    return result.variables.at("w").values<float>().back();
  });
}

}  // namespace gradpool::bench
