#include "model/engine/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/memory/out_of_memory.h"
#include "base/text/text.h"
#include "model/restoring.h"
#include "model/sizes.h"
#include "spec/tables.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

// With outlines for variables, and a seed for every table.
std::shared_ptr<const ModelSpec> AsStored(ModelSpec spec) {
  for (auto& [name, value] : spec.variables) value = Tensor::Outline(value.dtype(), value.shape());
  for (auto& [name, table] : spec.tables) table.seed = table.seed.value_or(HashOfName(name));
  return std::make_shared<const ModelSpec>(std::move(spec));
}

Charge ChargeFor(const ModelSpec& share, MemoryBudget& budget) {
  const Parameters::Footprint footprint = Parameters::FootprintOf(share);
  Charge charge = budget.KeepRoom(footprint.push);
  charge.ForceResize(footprint.stored);
  return charge;
}

// For a task to capture, so that the reservation lasts until it has run.
template <typename T>
auto Reserved(T value, Charge reservation) {
  return std::make_shared<std::pair<T, Charge>>(std::move(value), std::move(reservation));
}

}  // namespace

std::shared_ptr<const ModelSpec> Engine::ShareOf(const ModelSpec& spec, Shard shard) {
  if (shard.count == 1) return {std::shared_ptr<void>(), &spec};
  return std::make_shared<const ModelSpec>(Placement(spec, shard.count).ShareOf(spec, shard.index));
}

absl::Status Engine::CheckRoom(const ModelSpec& spec, Shard shard, const MemoryBudget& budget,
                               uint64_t table_bytes) {
  const Parameters::Footprint footprint = Parameters::FootprintOf(*ShareOf(spec, shard));
  return budget.CheckRoom(SaturatingAdd(footprint.stored, table_bytes),
                          shard.count == 1
                              ? "this model"
                              : absl::StrFormat("shard %d's share of this model", shard.index),
                          footprint.push);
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

Engine::Engine(const ModelSpec& spec, NamedTensors pieces, const Sharding& sharding,
               uint64_t incarnation, const Runtime& runtime)
    : spec_(AsStored(spec)),
      share_spec_(sharding.shard.count == 1 ? spec_ : ShareOf(*spec_, sharding.shard)),
      shard_(sharding.shard),
      variable_bytes_(DensePushBytes(*share_spec_)),
      sum_squares_(sharding.sum_squares),
      budget_(runtime.budget),
      strand_(std::make_shared<Strand>(runtime.executor)),
      share_(std::make_shared<Share>(share_spec_, std::move(pieces),
                                     ChargeFor(*share_spec_, runtime.budget), incarnation,
                                     runtime)),
      core_(BundleKind(std::shared_ptr<const Layout>(share_, &checks().layout()), runtime.executor),
            incarnation, strand_, runtime.budget),
      draft_(
          BundleKind(std::shared_ptr<const Layout>(share_, &checks().layout()), runtime.executor),
          incarnation, std::make_shared<Strand>(runtime.executor), runtime.budget),
      break_([broken = broken_, tell = runtime.on_broken, incarnation] {
        if (!broken->ok()) return;
        *broken = WithContext(OutOfMemory(), "a change to it was left half done");
        if (tell) tell(incarnation);
      }),
      tables_(spec_->tables),
      share_tables_(share_spec_->tables) {
  strand_->OnOutOfMemory(break_);
  KeepRoomForSlices(0);
}

void Engine::KeepRoomForSlices(uint64_t bytes) {
  if (share_spec_->tables.empty()) return;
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
  const uint64_t bytes = Parameters::FootprintOf(*ShareOf(saved.spec, sharding.shard)).stored;
  if (!FitsWhenRestored(bytes, runtime.budget))
    GP_RETURN_IF_ERROR(CheckRoom(saved.spec, sharding.shard, runtime.budget));
  auto engine = std::make_shared<Engine>(saved.spec, std::move(saved.variables), sharding,
                                         incarnation, runtime);
  GP_RETURN_IF_ERROR(AsDamage(engine->share_->Restore(saved)));
  return engine;
}

Part Engine::StagePush(Bundle bundle, Charge reservation, const ModelChecks& checks,
                       Executor& executor) {
  const BundleKind kind({std::shared_ptr<void>(), &checks.layout()}, executor);
  Part part = {.push = Core::Check(kind, std::move(bundle), std::move(reservation))};
  part.found = {part.push->shape.status(), part.push->type, part.push->gradient.size};
  return part;
}

template <typename GrowthOf>
uint64_t Engine::EstimateGrowth(GrowthOf growth_of) const {
  // Looking the ids up takes time, so they are all taken to be new while memory is so ample that
  // this cannot crowd another call out.
  const uint64_t most = growth_of(/*exact=*/false);
  const bool is_ample =
      most == 0 || budget_.CheckRoom(SaturatingMultiply(most_growth_ + most, 16), "").ok();
  return is_ample ? most : growth_of(/*exact=*/true);
}

absl::StatusOr<Charge> Engine::ReserveGrowth(const NamedTensors& ids) const {
  const uint64_t bytes = EstimateGrowth([&](bool exact) { return checks().GrowthOf(ids, exact); });
  if (bytes == 0) return Charge();
  return budget_.Store(bytes, 0, "the growth of table " + QuoteKeys(ids));
}

void Engine::ReserveGrowth(Part& push) const {
  if (!push.found.refusal.ok()) return;
  Bundle& bundle = push.push->gradient;
  constexpr char kWhat[] = "a step that creates rows";
  bundle.growth =
      EstimateGrowth([&](bool exact) { return checks().GrowthOf(bundle.gradients, exact); });
  if (bundle.growth == 0) return;
  push.growth = budget_.StoreNothing();
  push.found.refusal = budget_.CheckRoom(most_growth_ + bundle.growth, kWhat);
  if (push.found.refusal.ok()) push.found.refusal = push.growth.Resize(bundle.growth, kWhat);
}

Part Engine::StageAssign(NamedTensors values, Charge reservation) {
  return {.change = [held = Reserved(std::move(values), std::move(reservation))](
                        Engine& engine, const Order&) mutable {
    engine.WithShare(
        [held = std::move(held)](const absl::StatusOr<Share*>& share) {
          if (share.ok()) (*share)->Assign(std::move(held->first));
        },
        engine.variable_bytes_);
  }};
}

Part Engine::StageEdit(VariableEdit edit, Charge reservation) {
  return {.change = [held = Reserved(std::move(edit), std::move(reservation))](
                        Engine& engine, const Order&) mutable {
    for (const auto& [name, value] : held->first.values) {
      if (engine.share_spec_->buffers.contains(name))
        engine.core_.Amend([name](BundleSum& sum) { sum.Forget(name); });
    }
    engine.WithShare(
        [held = std::move(held)](const absl::StatusOr<Share*>& share) {
          if (share.ok()) (*share)->Edit(std::move(held->first));
        },
        engine.variable_bytes_);
  }};
}

Part Engine::StageLoad(ModelState state) const {
  const int64_t step = state.step;
  // That leaves room for more steps than can ever be taken.
  if (step < 0 || step > int64_t{1} << 62)
    return {.found = {InvalidArgument("the state's step is %d; it must be from 0 to 2^62", step)}};
  auto loadable = checks().Prepare(std::move(state));
  if (!loadable.ok()) return {.found = {loadable.status()}};
  return {
      .change = [state = *std::move(loadable), step](Engine& engine, const Order& order) mutable {
        engine.most_growth_ = 0;
        engine.core_.DropSum();
        engine.WithShare(
            [state = std::move(state), step,
             incarnation = order.incarnation](const absl::StatusOr<Share*>& share) {
              if (share.ok()) (*share)->Load(*state, step, incarnation);
            },
            kMuchWork);
      }};
}

void Engine::Apply(const Order& order, Part* part) {
  if (order.date > date_ && !spec_->tables.empty())
    strand_->Queue([share = share_, date = date_ = order.date] { share->SetDate(date); });
  switch (order.kind) {
    case Order::Kind::kAdd:
      GP_CHECK(part->push);
      return Add(order, *part->push, core_);
    case Order::Kind::kDrop:
      // Freeing memory may set off callbacks, and the caller may hold a lock.
      if (!part->push) return;
      return strand_->Queue([dropped = std::make_shared<Core::Offer>(*std::move(part->push))] {});
    case Order::Kind::kFlush:
      return Flush(order.count, order.update);
    case Order::Kind::kChange:
    case Order::Kind::kCopy:
      return part->change(*this, order);
    case Order::Kind::kServe:
    case Order::Kind::kSave:
      return WithShare(std::exchange(part->serve, nullptr), part->serve_bytes);
    case Order::Kind::kTend:
      return Tend(order.tables);
    case Order::Kind::kForget:
      return;
  }
}

void Engine::Tend(const std::map<std::string, Table>& tables) {
  WithShare(
      [this, tables](const absl::StatusOr<Share*>& share) {
        if (!share.ok()) return;
        if (tables != tables_) {
          tables_ = tables;
          const ModelSpec whole = {.tables = tables};
          share_tables_ = ShareOf(whole, shard_)->tables;
        }
        (*share)->Tend(share_tables_);
      },
      kMuchWork);
}

void Engine::Add(const Order& order, Core::Offer& offer, Core& sum) {
  Bundle& bundle = offer.gradient;
  bundle.discount = order.discount;
  bundle.is_lent &= order.is_awaited;
  for (const std::string& buffer : order.outdated) bundle.gradients.erase(buffer);
  most_growth_ += bundle.growth;
  for (const auto& [name, table] : share_spec_->tables) {
    const auto gradient = bundle.gradients.find(name);
    if (gradient == bundle.gradients.end()) continue;
    const auto& slices = std::get<IndexedSlices>(gradient->second);
    slice_bytes_ += slices.indices.byte_size() + slices.values.byte_size();
  }
  // The coordinator has judged the push, so it is offered with a stamp that is always fresh.
  GP_CHECK(sum.Apply({.local_step = INT64_MAX}, offer).value_or(false));
}

void Engine::Flush(int64_t count, Parameters::Update update) {
  most_growth_ = 0;
  // It takes all that there is, which is one term for each order to add or to copy.
  core_.Take(
      1,
      [self = shared_from_this(), count, update = std::move(update),
       slice_bytes = slice_bytes_.exchange(0)](absl::StatusOr<BundleSum> sum) {
        self->KeepRoomForSlices(slice_bytes);
        if (sum.ok()) self->EndStep(*std::move(sum), count, update);
      },
      variable_bytes_);
}

void Engine::EndStep(BundleSum sum, int64_t count, const Parameters::Update& update) {
  if (!broken_->ok()) return;
  const std::shared_ptr<Parameters::Ending> ending = share_->BeginEnding(std::move(sum), update);
  if (!sum_squares_ || !update.max_norm) return share_->Flush(*ending, count, std::nullopt);

  const double squares = share_->parameters().SquaresOf(*ending);
  {
    MutexLock lock(mu_);
    *broken_ = abandoned_;
    if (!broken_->ok()) return;
    strand_->Suspend();
    rest_of_step_ = [share = share_, ending, count](double norm) {
      share->Flush(*ending, count, norm);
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

void Engine::WithShare(Task task, size_t bytes) {
  strand_->Queue(
      [self = shared_from_this(), task = std::move(task)] {
        if (!self->broken_->ok()) return task(*self->broken_);
        try {
          task(self->share_.get());
        } catch (const std::bad_alloc&) {
          if (self->share_->is_torn()) self->break_();
          task(OutOfMemory());
        }
      },
      bytes);
}

Part Engine::StageFreeze(OnFrozen done, SnapshotFor whom) {
  return {.serve = [this, whom, done = std::move(done)](const absl::StatusOr<Share*>& share) {
    if (!share.ok()) return done(share.status());
    FrozenModel frozen = {.saved = {.spec = *spec_}};
    frozen.saved.spec.tables = tables_;
    const auto charge = std::make_shared<Charge>();
    const Parameters::Tables tables = (*share)->Freeze(frozen.saved, *charge, whom);
    freezes_[whom] = ++last_freeze_;
    for (const auto& [name, table] : tables) {
      frozen.tables[name] = BatchesOf(table, whom, /*only_increment=*/false);
      frozen.increments[name] = BatchesOf(table, whom, /*only_increment=*/true);
    }
    const auto thaw = [self = shared_from_this(), tables, whom, freeze = last_freeze_] {
      if (!self->IsFrozen(whom, freeze)) return;
      self->freezes_.erase(whom);
      for (const auto& [name, table] : tables) table->EndSnapshot(whom);
    };
    frozen.hold = {this, [charge, thaw, strand = strand_](const void*) { strand->Run(thaw); }};
    done(std::move(frozen));
  }};
}

bool Engine::IsFrozen(SnapshotFor whom, uint64_t freeze) const {
  return freezes_.contains(whom) && freezes_.at(whom) == freeze;
}

std::function<void(FrozenModel::OnRows)> Engine::BatchesOf(std::shared_ptr<EmbeddingTable> table,
                                                           SnapshotFor whom, bool only_increment) {
  return [self = shared_from_this(), table = std::move(table), whom, only_increment,
          freeze = last_freeze_](const FrozenModel::OnRows& done) {
    self->strand_->Run([=] {
      if (!self->broken_->ok()) return done(*self->broken_);
      if (!self->IsFrozen(whom, freeze))
        return done(absl::AbortedError("a later checkpoint has begun"));
      using Batch = absl::StatusOr<std::optional<TableRows>>;
      done(UnlessOutOfMemory([&] { return Batch(table->NextOfSnapshot(whom, only_increment)); }));
    });
  };
}

}  // namespace gradpool
