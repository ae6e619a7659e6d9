#include "model/engine/warm_start.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/random.h"
#include "base/text/text.h"
#include "model/optimizers/state.h"
#include "spec/tables.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// So that a cast to `dtype` makes no finite value infinite, which a model would refuse.
Tensor WithinRangeOf(const Tensor& values, DType dtype) {
  if (values.dtype() == dtype || dtype == DType::kFloat64) return values;
  const double largest = dtype == DType::kFloat16    ? 65504
                         : dtype == DType::kBFloat16 ? 0x1.FEp127
                                                     : std::numeric_limits<float>::max();
  Tensor wide = values.Cast(WideType(values.dtype())).Clone();
  VisitWideType(values.dtype(), [&]<typename T>(T) {
    for (T& value : wide.mutable_values<T>()) {
      if (std::isfinite(value))
        value = static_cast<T>(std::clamp<double>(value, -largest, largest));
    }
  });
  return wide;
}

// One variable or table of both models.
struct Counterparts {
  // Why the values cannot be copied, or "".
  std::string Misfit() const {
    const bool is_table = to.role == Layout::Role::kTable;
    if (is_table != (from.role == Layout::Role::kTable))
      return is_table ? "it is a variable there, and a table here"
                      : "it is a table there, and a variable here";
    if (is_table && from.shape != to.shape)
      return absl::StrFormat("its dim is %d there, and %d here", from.row_size, to.row_size);
    if (from.shape == to.shape &&
        (from.dtype == to.dtype || (IsFloat(from.dtype) && IsFloat(to.dtype))))
      return "";
    return absl::StrFormat("it is %s there, and %s here",
                           Describe(Tensor::Outline(from.dtype, from.shape)),
                           Describe(Tensor::Outline(to.dtype, to.shape)));
  }

  bool KeepsState() const {
    return from_rule && to_rule && from_rule->description == to_rule->description &&
           from_rule->rowwise == to_rule->rowwise;
  }

  // Takes the source's weights and the state beside them to the forms that the target has.
  void Convert(Tensor& weights, NamedTensors& state) const {
    NamedTensors old = std::exchange(state, {});
    const Tensor finest = WithinRangeOf(
        NeedsMaster(from.dtype) && from.dtype != to.dtype ? MasterOf(weights, old) : weights,
        to.dtype);
    weights = finest.Cast(to.dtype);
    if (to_rule && NeedsMaster(to.dtype)) {
      if (from.dtype != to.dtype) state[kMasterName] = finest.Cast(DType::kFloat32);
      if (from.dtype == to.dtype && old.contains(kMasterName))
        state.insert(old.extract(kMasterName));
    }
    for (const char* name : {kLastUsedName, kLastUsedAtName, kSightingsName})
      state.insert(old.extract(name));
    if (!KeepsState()) return;
    for (const char* name : {kUpdatesName, kMuProductName}) state.insert(old.extract(name));
    for (size_t slot = 0; slot < kMaxSlots; ++slot) {
      const char* name = to_rule->SlotName(slot);
      if (name != nullptr && old.contains(name))
        state[name] = WithinRangeOf(old.at(name), WideType(to.dtype)).Cast(WideType(to.dtype));
    }
  }

  Layout::Entry from, to;
  std::optional<Rule> from_rule, to_rule;
};

std::string NameOfRule(const std::optional<Rule>& rule) {
  if (!rule) return "none";
  return std::string(rule->rowwise ? "row-wise " : "") + rule->description->name;
}

// Fills in the report, and returns those that are copied.
std::vector<Counterparts> Match(const ModelSpec& source, const ModelSpec& target,
                                WarmStart& report) {
  const ModelChecks there({std::shared_ptr<void>(), &source});
  const ModelChecks here({std::shared_ptr<void>(), &target});
  const auto rule_of = [](const ModelChecks& model, const Layout::Entry& entry) {
    const Rule* rule = model.FirstRuleOf(entry);
    return rule != nullptr ? std::optional(*rule) : std::nullopt;
  };
  for (size_t number = 0; number < there.layout().size(); ++number)
    report.not_copied[there.layout()[number].name] = "the new model lacks it";
  std::vector<Counterparts> copied;
  for (size_t number = 0; number < here.layout().size(); ++number) {
    const Layout::Entry& to = here.layout()[number];
    if (report.not_copied.erase(to.name) == 0) {
      report.not_copied[to.name] = "it is new";
      continue;
    }
    const Layout::Entry& from = there.layout()[there.layout().NumberOf(to.name)];
    Counterparts both = {from, to, rule_of(there, from), rule_of(here, to)};
    if (std::string misfit = both.Misfit(); !misfit.empty()) {
      report.not_copied[to.name] = std::move(misfit);
      continue;
    }
    if (both.to_rule && !both.KeepsState()) {
      report.not_copied[to.name] = absl::StrFormat(
          "only its values were copied, since its optimizer is %s there, and %s here",
          NameOfRule(both.from_rule), NameOfRule(both.to_rule));
    }
    report.copied.push_back(to.name);
    copied.push_back(std::move(both));
  }
  return copied;
}

bool LieAlike(const Placement::Cut& a, const Placement::Cut& b) {
  return a.grid == b.grid && std::ranges::equal(a.pieces, b.pieces, [](auto& x, auto& y) {
           return x.shard == y.shard && x.begin == y.begin && x.end == y.end;
         });
}

// The new model is at step 0, so the rows' last uses are as far before that as before `step`.
std::function<void(FrozenModel::OnRows)> Converted(std::function<void(FrozenModel::OnRows)> ask,
                                                   const Counterparts& table, int64_t step) {
  return [ask = std::move(ask), table, step](FrozenModel::OnRows done) {
    ask([table, step, done = std::move(done)](absl::StatusOr<std::optional<TableRows>> batch) {
      if (TableRows* rows = batch.ok() && *batch ? &**batch : nullptr) {
        table.Convert(rows->values, rows->state);
        const auto uses = rows->state.at(kLastUsedName).mutable_values<int64_t>();
        for (size_t i = 0; i < uses.size(); i += 2) uses[i] -= step;
      }
      done(std::move(batch));
    });
  };
}

WarmStartShare PlanWarmStart(FrozenModel source, const ModelSpec& target, Shard shard) {
  SavedModel& saved = source.saved;
  WarmStartShare share = {.report = {.step = saved.step}, .moving = {.step = saved.step}};
  Inheritance& staying = share.staying;
  staying.target = target;
  const Placement old_places(saved.spec, shard.count);
  const Placement new_places(target, shard.count);
  for (const Counterparts& both : Match(saved.spec, target, share.report)) {
    const std::string& name = both.to.name;
    if (both.to.role == Layout::Role::kTable) {
      staying.tables.tables[name] = Converted(source.tables.at(name), both, saved.step);
      staying.table_bytes += EmbeddingTable::BytesOfRows(target.tables.at(name),
                                                         both.to_rule ? &*both.to_rule : nullptr,
                                                         saved.increments.at(name).rows);
    } else if (saved.variables.contains(name)) {
      const bool stays = LieAlike(old_places.cuts().at(name), new_places.cuts().at(name));
      NamedTensors state = std::move(saved.optimizer_state[name]);
      Tensor& value = (stays ? staying.variables : share.moving.variables)[name] =
          saved.variables.at(name);
      both.Convert(value, state);
      if (!state.empty())
        (stays ? staying.optimizer_state : share.moving.optimizer_state)[name] = std::move(state);
    }
  }
  staying.tables.hold = std::move(source.hold);
  return share;
}

}  // namespace

Part StageSetAside(Engine& source, Shard shard, Cargo::SetAside what,
                   std::function<void(absl::StatusOr<WarmStartShare>)> done) {
  const SnapshotFor whom{RandomId() | 2};
  const auto plan = [shard, what = std::move(what),
                     done = std::move(done)](absl::StatusOr<FrozenModel> frozen) {
    if (!frozen.ok()) return done(frozen.status());
    WarmStartShare share = PlanWarmStart(*std::move(frozen), what.target, shard);
    share.staying.id = what.id;
    done(std::move(share));
  };
  Part part = source.StageFreeze(plan, whom);
  part.serve_bytes = Engine::kMuchWork;
  return part;
}

absl::Status Engine::CheckState(const ModelSpec& spec, Shard shard, const ModelState& state) {
  return ModelChecks(ShareOf(spec, shard)).CheckState(state);
}

void Engine::Inherit(Inheritance inheritance) {
  SavedModel saved = {.optimizer_state = std::move(inheritance.optimizer_state)};
  GP_CHECK(share_->Restore(saved).ok());
  if (inheritance.tables.tables.empty()) return;
  inheritance_ = inheritance.id;
  inherited_ = std::make_shared<FrozenModel>(std::move(inheritance.tables));
}

void Engine::CopyInheritedRows() {
  if (inherited_ == nullptr) return;
  strand_->Run(
      [self = shared_from_this(), source = std::move(inherited_)] { self->CopyNextBatch(source); },
      kMuchWork);
}

void Engine::CopyRowsFrom(const std::shared_ptr<Engine>& source,
                          std::function<std::optional<Inheritance>()> take) {
  const auto begin = [self = shared_from_this(), take = std::move(take)] {
    std::optional<Inheritance> taken = take();
    const auto rows = taken ? std::make_shared<FrozenModel>(std::move(taken->tables)) : nullptr;
    self->strand_->Resume([self, rows] { rows ? self->CopyNextBatch(rows) : self->break_(); },
                          kMuchWork);
  };
  strand_->Run(
      [strand = strand_, source, begin] {
        strand->Suspend();
        source ? source->strand().Run(begin) : begin();
      },
      kMuchWork);
}

// Each batch is read on the source's strand and stored on this one, so the source trains on.
void Engine::CopyNextBatch(const std::shared_ptr<FrozenModel>& source) {
  if (source->tables.empty()) return share_->KeepToMaxRows();
  strand_->Suspend();
  const auto store = [self = shared_from_this(),
                      source](absl::StatusOr<std::optional<TableRows>> batch) {
    const auto table = source->tables.begin();
    if (!batch.ok()) return self->break_();
    if (!*batch) {
      source->tables.erase(table);
    } else if (!self->share_->RestoreBatch(table->first, **batch, /*has_room=*/true).ok()) {
      return self->break_();
    }
    self->CopyNextBatch(source);
  };
  source->tables.begin()->second([strand = strand_, store](auto batch) {
    strand->Resume(std::bind_front(store, std::move(batch)), kMuchWork);
  });
}

}  // namespace gradpool
