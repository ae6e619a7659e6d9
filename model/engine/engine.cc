#include "model/engine/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/memory/out_of_memory.h"
#include "base/text/text.h"
#include "model/restoring.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

std::shared_ptr<const ModelSpec> OutlineOf(ModelSpec spec) {
  for (auto& [name, value] : spec.variables) value = Tensor::Outline(value.dtype(), value.shape());
  return std::make_shared<const ModelSpec>(std::move(spec));
}

// For a lone server that is `spec` itself, which must then outlive the result.
std::shared_ptr<const ModelSpec> ShareOf(const ModelSpec& spec, Shard shard) {
  if (shard.count == 1) return {std::shared_ptr<void>(), &spec};
  return std::make_shared<const ModelSpec>(Placement(spec, shard.count).ShareOf(spec, shard.index));
}

}  // namespace

absl::StatusOr<Charge> Engine::ChargeFor(const ModelSpec& spec, Shard shard, MemoryBudget& budget) {
  const Parameters::Footprint footprint = Parameters::FootprintOf(*ShareOf(spec, shard));
  return budget.Store(footprint.stored, footprint.push,
                      shard.count == 1
                          ? "this model"
                          : absl::StrFormat("shard %d's share of this model", shard.index));
}

absl::Status Engine::CheckPieces(const ModelSpec& spec, Shard shard, const NamedTensors& pieces) {
  const std::shared_ptr<const ModelSpec> share = ShareOf(spec, shard);
  const NamedTensors& outlines = share->variables;
  for (const auto& [name, outline] : outlines) {
    const auto piece = pieces.find(name);
    if (piece == pieces.end() || pieces.size() != outlines.size()) {
      return InvalidArgument("shard %d holds pieces of %s, and not of %s", shard.index,
                             QuoteKeys(outlines), QuoteKeys(pieces));
    }
    GP_RETURN_IF_ERROR(
        CheckForm(piece->second, outline.dtype(), outline.shape(), "the piece of " + Quote(name)));
  }
  if (pieces.size() == outlines.size()) return absl::OkStatus();
  return InvalidArgument("shard %d holds no piece of %s", shard.index, QuoteKeys(pieces));
}

Engine::Engine(const ModelSpec& spec, NamedTensors pieces, Charge footprint,
               const Sharding& sharding, uint64_t incarnation, const Runtime& runtime)
    : spec_(OutlineOf(spec)),
      share_(sharding.shard.count == 1 ? spec_ : ShareOf(*spec_, sharding.shard)),
      variable_bytes_(DensePushBytes(*share_)),
      sum_squares_(sharding.sum_squares),
      budget_(runtime.budget),
      strand_(std::make_shared<Strand>(runtime.executor)),
      store_(std::make_shared<Store>(share_, std::move(pieces), std::move(footprint), incarnation,
                                     runtime)),
      core_(BundleKind(std::shared_ptr<const Layout>(store_, &checks().layout()), runtime.executor),
            incarnation, strand_, runtime.budget),
      break_([broken = broken_, tell = runtime.on_broken, incarnation] {
        if (!broken->ok()) return;
        *broken = WithContext(OutOfMemory(), "a change to it was left half done");
        if (tell) tell(incarnation);
      }) {
  core_.SetMaxStaleness(std::nullopt);
  strand_->OnOutOfMemory(break_);
  KeepRoomForSlices(0);
}

void Engine::KeepRoomForSlices(uint64_t bytes) {
  if (share_->tables.empty()) return;
  // The pushes are in flight, and their sum is stored.
  const uint64_t limit = budget_.usage().limit;
  const uint64_t room = std::clamp(2 * bytes, limit / 32, limit / 4);
  if (room <= room_bytes_) return;
  room_bytes_ = room;
  room_ = budget_.KeepRoom(variable_bytes_ + room);
}

absl::StatusOr<std::shared_ptr<Engine>> Engine::Restore(SavedModel& saved, const Sharding& sharding,
                                                        uint64_t incarnation,
                                                        const Runtime& runtime) {
  GP_RETURN_IF_ERROR(AsDamage(Validate(saved.spec)));
  GP_RETURN_IF_ERROR(AsDamage(CheckPieces(saved.spec, sharding.shard, saved.variables)));
  absl::StatusOr<Charge> footprint = ChargeFor(saved.spec, sharding.shard, runtime.budget);
  if (!footprint.ok()) {
    const uint64_t bytes = Parameters::FootprintOf(*ShareOf(saved.spec, sharding.shard)).stored;
    if (!FitsWhenRestored(bytes, runtime.budget)) return footprint.status();
    (footprint = runtime.budget.StoreNothing())->ForceResize(bytes);
  }
  auto engine = std::make_shared<Engine>(saved.spec, std::move(saved.variables),
                                         *std::move(footprint), sharding, incarnation, runtime);
  GP_RETURN_IF_ERROR(AsDamage(engine->store_->Restore(saved)));
  engine->core_.SetStep(saved.step);
  return engine;
}

uint64_t Engine::GrowthOf(const NamedGradients& gradients) const {
  const uint64_t most = checks().GrowthOf(gradients, /*exact=*/false);
  return CheckGrowth(most).ok() ? most : checks().GrowthOf(gradients, /*exact=*/true);
}

absl::Status Engine::CheckGrowth(uint64_t growth) const {
  if (growth == 0) return absl::OkStatus();
  return budget_.CheckRoom(most_growth_ + growth, "a step that creates rows");
}

void Engine::Add(Stamp stamp, Core::Offer& offer) {
  const Bundle& bundle = offer.gradient;
  most_growth_ += bundle.growth;
  for (const auto& [name, table] : share_->tables) {
    const auto gradient = bundle.gradients.find(name);
    if (gradient == bundle.gradients.end()) continue;
    const auto& slices = std::get<IndexedSlices>(gradient->second);
    slice_bytes_ += slices.indices.byte_size() + slices.values.byte_size();
  }
  GP_CHECK(core_.Apply(stamp, offer).value_or(false));
}

void Engine::Flush(int64_t count, Parameters::Update update) {
  most_growth_ = 0;
  core_.Take(
      count,
      [self = shared_from_this(), count, update = std::move(update),
       slice_bytes = slice_bytes_.exchange(0)](absl::StatusOr<BundleSum> sum) {
        self->KeepRoomForSlices(slice_bytes);
        if (sum.ok()) self->EndStep(*std::move(sum), count, update);
      },
      variable_bytes_);
}

void Engine::EndStep(BundleSum sum, int64_t count, const Parameters::Update& update) {
  if (!broken_->ok()) return;
  const std::shared_ptr<Parameters::Ending> ending = store_->BeginEnding(std::move(sum), update);
  if (!sum_squares_ || !update.max_norm) return store_->Flush(*ending, count, std::nullopt);

  const double squares = store_->parameters().SquaresOf(*ending);
  {
    MutexLock lock(mu_);
    *broken_ = abandoned_;
    if (!broken_->ok()) return;
    strand_->Suspend();
    rest_of_step_ = [store = store_, ending, count](double norm) {
      store->Flush(*ending, count, norm);
    };
  }
  sum_squares_(squares, [weak = weak_from_this()](double total) {
    if (const auto self = weak.lock()) self->ResumeStep(total);
  });
}

void Engine::ResumeStep(std::optional<double> squares) {
  std::function<void(double)> rest;
  absl::Status reason;
  {
    MutexLock lock(mu_);
    rest = std::exchange(rest_of_step_, nullptr);
    reason = abandoned_;
  }
  if (!rest) return;
  strand_->Resume(
      [self = shared_from_this(), rest, squares, reason] {
        if (squares) return rest(std::sqrt(*squares));
        *self->broken_ = reason;
      },
      variable_bytes_);
}

void Engine::Abandon(const absl::Status& reason) {
  {
    MutexLock lock(mu_);
    abandoned_ = reason;
  }
  ResumeStep(std::nullopt);
}

void Engine::Assign(std::shared_ptr<Charged<NamedTensors>> values) {
  WithStore(
      [values = std::move(values)](const absl::StatusOr<Store*>& store) {
        if (store.ok()) (*store)->Assign(std::move(values->value));
      },
      variable_bytes_);
}

void Engine::Edit(std::shared_ptr<Charged<VariableEdit>> edit) {
  for (const auto& [name, value] : edit->value.values) {
    if (share_->buffers.contains(name)) core_.Amend([name](BundleSum& sum) { sum.Forget(name); });
  }
  WithStore(
      [edit = std::move(edit)](const absl::StatusOr<Store*>& store) {
        if (store.ok()) (*store)->Edit(std::move(edit->value));
      },
      variable_bytes_);
}

void Engine::Load(std::shared_ptr<Parameters::Loadable> state, int64_t step, uint64_t incarnation) {
  most_growth_ = 0;
  core_.Reincarnate(incarnation, step);
  WithStore(
      [state = std::move(state), step, incarnation](const absl::StatusOr<Store*>& store) {
        if (store.ok()) (*store)->Load(*state, step, incarnation);
      },
      kMuchWork);
}

void Engine::WithStore(Task task, size_t bytes) {
  strand_->Queue(
      [self = shared_from_this(), task = std::move(task)] {
        if (!self->broken_->ok()) return task(*self->broken_);
        try {
          task(self->store_.get());
        } catch (const std::bad_alloc&) {
          if (self->store_->is_torn()) self->break_();
          task(OutOfMemory());
        }
      },
      bytes);
}

void Engine::Freeze(OnFrozen done) {
  WithStore([this, done = std::move(done)](const absl::StatusOr<Store*>& store) {
    if (!store.ok()) return done(store.status());
    FrozenModel frozen = {.saved = {.spec = *spec_}};
    const auto charge = std::make_shared<Charge>();
    const Parameters::Tables tables = (*store)->Freeze(frozen.saved, *charge);
    ++freezes_;
    for (const auto& [name, table] : tables) frozen.tables[name] = BatchesOf(table);
    const auto thaw = [self = shared_from_this(), tables, freeze = freezes_] {
      if (freeze != self->freezes_) return;
      for (const auto& [name, table] : tables) table->EndSnapshot();
    };
    frozen.hold = {this, [charge, thaw, strand = strand_](const void*) { strand->Run(thaw); }};
    done(std::move(frozen));
  });
}

std::function<void(FrozenModel::OnRows)> Engine::BatchesOf(std::shared_ptr<EmbeddingTable> table) {
  return [self = shared_from_this(), table = std::move(table),
          freeze = freezes_](const FrozenModel::OnRows& done) {
    self->strand_->Run([=] {
      if (!self->broken_->ok()) return done(*self->broken_);
      if (freeze != self->freezes_) return done(absl::AbortedError("a later checkpoint has begun"));
      using Batch = absl::StatusOr<std::optional<TableRows>>;
      done(UnlessOutOfMemory([&] { return Batch(table->NextOfSnapshot()); }));
    });
  };
}

}  // namespace gradpool
