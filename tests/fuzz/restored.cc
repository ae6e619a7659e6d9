#include "tests/fuzz/restored.h"

#include <memory>
#include <utility>

#include "accumulator/hosted_accumulator.h"
#include "base/status.h"
#include "tests/support/fake_runtime.h"
#include "tests/support/lone_model.h"

namespace gradpool::fuzz {
namespace {

constexpr auto kIgnore = [](const auto& /*answer*/) {};

void Train(LoneModel& model, test::FakeRuntime& world) {
  const ModelSpec spec = model.spec();
  const Tensor ids = Tensor::Vector<int64_t>({1, 7, 1000});
  NamedGradients gradients;
  for (const auto& [name, outline] : spec.variables) {
    gradients[name] = Tensor::Full(outline.dtype(), outline.shape(), 1);
  }
  for (const auto& [name, table] : spec.tables) {
    if (table.dim > 4096) continue;
    model.Lookup({}, "worker", {{name, ids}}, /*create=*/true, kIgnore);
    gradients[name] = IndexedSlices{ids, Tensor::Full(table.dtype, {3, table.dim}, 1)};
  }
  model.Reopen();
  model.Push({.stamp = {0, model.Info().step}, .bundle = {"worker", std::move(gradients)}})
      .IgnoreError();
  model.ClaimPart({}, "worker", {.key = "epoch", .parts = 3}).IgnoreError();
  world.clock.Advance(absl::Hours(1));
  model.State(kIgnore);
  world.executor.RunAll();
  model.Info();
  model.Close(absl::CancelledError());
}

template <typename Hosted>
absl::Status RestoreAndTake(const SavedAccumulator& saved, typename Hosted::Gradient gradient,
                            const Runtime& runtime) {
  GP_ASSIGN_OR_RETURN(const auto accumulator, Hosted::Restore(saved, 1, runtime));
  accumulator->Apply({}, {0, saved.step}, std::move(gradient)).IgnoreError();
  accumulator->Take({}, 1, kIgnore);
  accumulator->Close(absl::CancelledError());
  return absl::OkStatus();
}

}  // namespace

absl::Status RestoreAndTrain(checkpoint::Contents contents, Shard shard) {
  test::FakeRuntime world = {.budget = std::make_shared<MemoryBudget>(16 << 20)};
  absl::Status first;
  for (auto& [name, saved] : contents.models) {
    if (shard.count > 1) {
      first.Update(Engine::Restore(saved, {shard}, 1, world.runtime()).status());
      continue;
    }
    const auto model = LoneModel::Restore(std::move(saved), 1, world.runtime());
    if (model.ok()) Train(**model, world);
    first.Update(model.status());
  }
  for (const auto& [name, saved] : contents.accumulators) {
    const Tensor values = saved.sum.Cast(saved.spec.dtype).Clone();
    const absl::Status status =
        saved.sparse ? RestoreAndTake<HostedSparse>(saved, {saved.indices, values}, world.runtime())
                     : RestoreAndTake<HostedDense>(saved, values, world.runtime());
    first.Update(AsDamage(status));
  }
  world.executor.RunAll();
  return first;
}

}  // namespace gradpool::fuzz
