// The methods of Engine that keep a standby's share the same as its primary's.
#include <utility>

#include "base/memory/out_of_memory.h"
#include "base/overloaded.h"
#include "model/engine/engine.h"

namespace gradpool {

void Engine::Draft(const Order& order, Part& part) {
  if (order.kind == Order::Kind::kAdd) Add(order, part.push.value(), draft_);
  part.push.reset();
}

void Engine::CloseDraft(const Order& order, std::function<void(absl::StatusOr<CopiedSum>)> done) {
  draft_.Take(
      1,
      [is_whole_step = order.is_whole_step, done = std::move(done)](absl::StatusOr<BundleSum> sum) {
        done(UnlessOutOfMemory([&]() -> absl::StatusOr<CopiedSum> {
          GP_RETURN_IF_ERROR(sum.status());
          return std::move(*sum).Copy(is_whole_step);
        }));
      },
      variable_bytes_);
}

void Engine::DropDraft() { draft_.DropSum(); }

void Engine::AddCopied(CopiedSum copied) {
  Core::Offer nothing = {.gradient = {.weight = 0}, .shape = Shape()};
  GP_CHECK(core_.Apply({.local_step = INT64_MAX}, nothing).value_or(false));
  // The first is taken as it is, which visits no element.
  const size_t bytes = core_.state().count > 1 ? variable_bytes_ : 0;
  core_.Amend([copied = std::make_shared<CopiedSum>(std::move(copied))](
                  BundleSum& sum) { sum.Add(std::move(*copied)); },
              bytes);
}

Part Engine::StageCargo(const Order& order, Cargo cargo,
                        std::function<void(const absl::Status&)> on_failure) const {
  const auto serve = [&](auto change) {
    return Part{.serve =
                    [change = std::move(change), on_failure](absl::StatusOr<Share*> share) {
                      const absl::Status status = share.ok() ? change(**share) : share.status();
                      if (!status.ok()) on_failure(status);
                    },
                .serve_bytes = kMuchWork};
  };
  return std::visit(
      Overloaded{
          [](std::monostate) { return Part(); }, [](Cargo::SetAside&) { return Part(); },
          [](CopiedSum& sum) {
            return Part{.change = [sum = std::move(sum)](Engine& engine, const Order&) mutable {
              engine.AddCopied(std::move(sum));
            }};
          },
          [](Cargo::Assigned& assigned) { return StageAssign(std::move(assigned.values), {}); },
          [](VariableEdit& edit) { return StageEdit(std::move(edit), {}); },
          [&](ModelState& state) { return StageLoad(std::move(state)); },
          [&](Cargo::Sighted& sighted) {
            return serve([call = order.call, ids = std::move(sighted.ids)](Share& share) {
              return share.Lookup(call, ids, {.has_room = true}).status();
            });
          },
          [&](Cargo::Imported& imported) {
            return serve([call = order.call, imported = std::move(imported)](Share& share) {
              return share.Import(call, imported.table, imported.rows);
            });
          },
          [&](Cargo::Deleted& deleted) {
            return serve([call = order.call, deleted = std::move(deleted)](Share& share) {
              return share.Delete(call, deleted.table, deleted.ids);
            });
          }},
      cargo.what);
}

void Engine::TakeImage(std::function<void(absl::StatusOr<FrozenModel>, EngineImage)> done) {
  const auto image = std::make_shared<EngineImage>();
  core_.Peek([image](const Core::State&, const BundleSum* sum) {
    if (sum != nullptr) image->sum = BundleSum(*sum).Copy(/*is_whole_step=*/false);
  });
  const auto on_frozen = [this, image, done = std::move(done)](absl::StatusOr<FrozenModel> frozen) {
    if (frozen.ok()) {
      SavedModel saved = std::exchange(frozen->saved, {});
      *image = {std::move(saved.spec),      saved.step,
                std::move(saved.variables), std::move(saved.optimizer_state),
                share_->unsaved(),          std::move(image->sum)};
    }
    done(std::move(frozen), std::move(*image));
  };
  WithShare(StageFreeze(on_frozen, SnapshotFor::kStandby).serve);
  strand_->Drain();
}

absl::StatusOr<std::shared_ptr<Engine>> Engine::FromImage(EngineImage image,
                                                          const Sharding& sharding,
                                                          uint64_t identity,
                                                          const Runtime& runtime) {
  SavedModel saved = {std::move(image.spec), image.step, std::move(image.variables),
                      std::move(image.optimizer_state)};
  GP_ASSIGN_OR_RETURN(auto engine, Restore(saved, sharding, identity, runtime));
  engine->share_->RestoreUnsaved(std::move(image.unsaved));
  if (image.sum) engine->AddCopied(*std::move(image.sum));
  return engine;
}

}  // namespace gradpool
