// The calls of Parameters that take no step: edits, rows of tables, and the saved state.
#include <span>
#include <utility>

#include "base/memory/copy.h"
#include "base/status.h"
#include "base/text/text.h"
#include "model/engine/parameters.h"
#include "model/optimizers/state.h"
#include "model/sizes.h"
#include "model/tables/bulk.h"
#include "tensor/blocks.h"

namespace gradpool {
namespace {

uint64_t BytesOf(const NamedTensors& tensors) {
  uint64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.byte_size();
  return bytes;
}

}  // namespace

class Parameters::Loadable {
 public:
  int64_t step = 0;
  NamedTensors values;
  std::vector<Variable::State> states;
  std::vector<std::unique_ptr<EmbeddingTable>> tables;  // Null for those that stay.
  Charge charge;                                        // For `values` and `states`.
};

std::unique_ptr<EmbeddingTable> Parameters::NewTable(const Layout::Entry& entry,
                                                     const Table& options) const {
  return std::make_unique<EmbeddingTable>(entry.name, options, FirstRuleOf(entry),
                                          layout_.spec().deterministic, budget_);
}

EmbeddingTable& Parameters::TableNamed(const std::string& name) const {
  return *tables_[layout_.NumberOf(name) - variables_.size()];
}

void Parameters::Edit(VariableEdit edit) {
  for (const auto& [name, value] : edit.values) {
    if (pending_) pending_->buffers.erase(name);
  }
  uint64_t other_bytes = BytesOf(edit.masks);
  for (const auto& [name, mask] : edit.masks) {
    const Tensor value = std::move(edit.values.extract(name).mapped());
    variables_[layout_.NumberOf(name)].Edit(value, mask);
    other_bytes += value.byte_size();
  }
  Detach(edit.values, other_bytes);
  Overwrite(std::move(edit.values));
}

std::map<std::string, int64_t> Parameters::TableSizes() const {
  std::map<std::string, int64_t> sizes;
  for (const auto& [name, table] : layout_.spec().tables) sizes[name] = TableNamed(name).size();
  return sizes;
}

uint64_t Parameters::TableBytes() const {
  uint64_t bytes = 0;
  for (const auto& table : tables_) bytes += table->byte_size();
  return bytes;
}

void Parameters::SetStep(int64_t step) {
  for (const auto& table : tables_) table->SetStep(step);
}

void Parameters::SetDate(int64_t date) {
  date_ = date;
  for (const auto& table : tables_) table->SetDate(date);
}

void Parameters::KeepToMaxRows() {
  for (const auto& table : tables_) table->KeepToMaxRows();
}

void Parameters::Tend(const std::map<std::string, Table>& options) {
  for (const auto& [name, own] : options) {
    EmbeddingTable& table = TableNamed(name);
    {
      MutexLock lock(replacing_tables_);
      table.set_options(own);
    }
    table.Tend();
  }
}

uint64_t Parameters::GrowthOf(size_t number, const Tensor& ids, bool exact) const {
  if (exact && ids.is_outline()) return 0;
  uint64_t rows = ids.size();
  if (exact) {
    MutexLock lock(replacing_tables_);
    rows = tables_[number - layout_.num_variables()]->CountAbsent(ids.values<int64_t>());
  }
  const Layout::Entry& entry = layout_[number];
  return EmbeddingTable::BytesOfRows(layout_.spec().tables.at(entry.name), FirstRuleOf(entry),
                                     rows);
}

uint64_t Parameters::GrowthOf(const NamedGradients& gradients, bool exact) const {
  uint64_t bytes = 0;
  for (size_t number = layout_.num_variables(); number < layout_.size(); ++number) {
    const auto gradient = gradients.find(layout_[number].name);
    if (gradient == gradients.end() || !GradientsCreateRows(number)) continue;
    bytes += GrowthOf(number, std::get<IndexedSlices>(gradient->second).indices, exact);
  }
  return bytes;
}

uint64_t Parameters::GrowthOf(const NamedTensors& ids, bool exact) const {
  uint64_t bytes = 0;
  for (const auto& [name, wanted] : ids) bytes += GrowthOf(layout_.NumberOf(name), wanted, exact);
  return bytes;
}

bool Parameters::GradientsCreateRows(size_t number) const {
  MutexLock lock(replacing_tables_);
  return tables_[number - layout_.num_variables()]->options().admit_after == 1;
}

absl::StatusOr<LookupResult> Parameters::Lookup(const NamedTensors& ids, LookupRules rules,
                                                int64_t step, Allocate allocate,
                                                absl::FunctionRef<void()> before_changing) {
  GP_ASSIGN_OR_RETURN(const uint64_t bytes, CheckLookup(ids));
  rules.past_caches |= bytes >= kTooLargeForCaches;
  struct Part {
    const std::string& name;
    const Tensor& ids;
    EmbeddingTable& table;
    Tensor& rows;
    EmbeddingTable::Plan plan;
  };
  std::vector<Part> parts;
  parts.reserve(ids.size());
  LookupResult result = {step};
  for (const auto& [name, wanted] : ids) {
    const Layout::Entry& entry = layout_[layout_.NumberOf(name)];
    Tensor& rows = result.rows[name] = allocate(entry.dtype, RowsShape(wanted, entry));
    parts.push_back({name, wanted, TableNamed(name), rows});
  }
  const size_t tasks = bytes / (Blocks::kTaskElements * sizeof(float)) + 1;
  executor_.ParallelFor(parts.size(), parts.size() / tasks + 1, [&](size_t begin, size_t end) {
    for (Part& part : std::span(parts).subspan(begin, end - begin))
      part.plan = part.table.PlanLookup(part.ids.values<int64_t>(), rules, part.rows, executor_);
  });
  // No table changes until all of them have their memory.
  for (auto& [name, wanted, table, rows, plan] : parts) {
    GP_RETURN_IF_ERROR(table.ReserveFor(plan));
    if (table.options().admit_after > 1) result.admit_after[name] = table.options().admit_after;
    if (plan.absent_positions().empty()) continue;
    Tensor& found = result.found[name] = Tensor::Full(DType::kBool, wanted.shape(), 1);
    for (const size_t i : plan.absent_positions()) found.mutable_data()[i] = std::byte{0};
  }
  if (rules.create) before_changing();
  for (Part& part : parts) part.table.Lookup(std::move(part.plan), step, part.rows, executor_);
  return result;
}

absl::StatusOr<Charge> Parameters::ReserveForImport(const std::string& table,
                                                    const TableRows& rows) const {
  return budget_.Store(GrowthOf(layout_.NumberOf(table), rows.ids, /*exact=*/false), 0,
                       "an import whose ids may all be new");
}

absl::Status Parameters::Import(const std::string& table, const TableRows& rows, int64_t step) {
  GP_RETURN_IF_ERROR(CheckImport(table, rows));
  return TableNamed(table).Import(rows, step);
}

std::map<std::string, NamedTensors> Parameters::OptimizerState() const {
  std::map<std::string, NamedTensors> states;
  for (size_t number = 0; number < variables_.size(); ++number) {
    const Rule* rule = FirstRuleOf(layout_[number]);
    if (rule == nullptr) continue;
    NamedTensors named = variables_[number].NamedState(*rule);
    if (!named.empty()) states[layout_[number].name] = std::move(named);
  }
  return states;
}

uint64_t Parameters::DenseBytes() const {
  uint64_t bytes = BytesOf(values_);
  for (const auto& [name, named] : OptimizerState()) bytes += BytesOf(named);
  return bytes;
}

uint64_t Parameters::StateBytes() const {
  // The variables and their state are shared, and so cost their size only after the next step.
  uint64_t bytes = DenseBytes();
  for (const auto& table : tables_) bytes += table->SaveBytes();
  return bytes;
}

ModelState Parameters::State() const {
  ModelState state = {.variables = values_, .optimizer_state = OptimizerState()};
  for (const auto& [name, table] : layout_.spec().tables) {
    state.tables[name] = TableNamed(name).Save();
  }
  return state;
}

Parameters::Tables Parameters::Freeze(SavedModel& saved, Charge& charge, SnapshotFor whom) {
  charge = budget_.Hold(DenseBytes());
  saved.variables = values_;
  saved.optimizer_state = OptimizerState();
  Tables frozen;
  for (size_t i = 0; i < tables_.size(); ++i) {
    const std::string& name = layout_[variables_.size() + i].name;
    saved.increments[name] = tables_[i]->BeginSnapshot(whom);
    frozen[name] = tables_[i];
  }
  return frozen;
}

absl::Status Parameters::Restore(SavedModel& saved) {
  for (auto& [name, named] : saved.optimizer_state) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_.FindVariable(name));
    // Only the forms are checked: a model that has diverged must come back too.
    NamedTensors forms = named;
    for (auto& [slot, value] : forms) {
      if (!IsTallyName(slot)) value = Tensor::Outline(value.dtype(), value.shape());
    }
    const Rule* rule = FirstRuleOf(*entry);
    GP_RETURN_IF_ERROR(entry->Blame(CheckOptimizerState(rule, entry->dtype, entry->shape, forms)));
    if (named.empty()) continue;
    variables_[layout_.NumberOf(name)].set_state(
        Variable::State::From(std::exchange(named, {}), *rule, values_.at(name)));
  }
  ChargeForLateMomentum();
  for (const auto& [name, next_batch] : saved.tables) {
    GP_RETURN_IF_ERROR(layout_.FindTable(name).status());
    while (true) {
      GP_ASSIGN_OR_RETURN(const std::optional<TableRows> rows, next_batch());
      if (!rows) break;
      GP_RETURN_IF_ERROR(RestoreBatch(name, *rows, saved.step, /*has_room=*/false));
    }
    if (saved.increments.contains(name))
      TableNamed(name).MarkSaved(saved.increments.at(name).snapshot);
  }
  return absl::OkStatus();
}

absl::Status Parameters::RestoreBatch(const std::string& table, const TableRows& rows, int64_t step,
                                      bool has_room) {
  GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_.FindTable(table));
  return entry->Blame(TableNamed(table).RestoreBatch(rows, step, has_room));
}

std::optional<Parameters::Reduced> Parameters::reduced() const {
  if (!pending_) return std::nullopt;
  Reduced reduced = {pending_->step, pending_->buffers};
  for (size_t number = 0; number < pending_->gradients.size(); ++number) {
    RowSum sum = pending_->gradients[number].sparse;
    if (sum.empty()) continue;
    RowSum::Rows rows = sum.Finish(executor_);
    reduced.rows[layout_[number].name] = {std::move(rows.indices), std::move(rows.values)};
  }
  return reduced;
}

void Parameters::RestoreReduced(Reduced reduced) {
  Detach(reduced.buffers);
  pending_ = {reduced.step, std::move(reduced.buffers), std::vector<GradientSum>(layout_.size()),
              budget_.StoreNothing()};
  for (auto& [name, rows] : reduced.rows)
    pending_->gradients[layout_.NumberOf(name)].sparse.Add(std::move(rows), 1);
}

absl::StatusOr<std::shared_ptr<Parameters::Loadable>> Parameters::Prepare(ModelState state) const {
  GP_RETURN_IF_ERROR(CheckState(state));
  auto loadable = std::make_shared<Loadable>();
  loadable->step = state.step;
  uint64_t other_bytes = 0;
  for (const auto& [name, named] : state.optimizer_state) other_bytes += BytesOf(named);
  // They take the place of stored state at once, so there is nothing to refuse.
  loadable->charge = budget_.Hold(BytesOf(state.variables) + other_bytes);

  for (size_t number = 0; number < layout_.size(); ++number) {
    const Layout::Entry& entry = layout_[number];
    if (entry.role != Layout::Role::kTable) {
      const NamedTensors& named = state.optimizer_state[entry.name];
      Variable::State& built = loadable->states.emplace_back();
      if (named.empty()) continue;
      built = Variable::State::From(named, *FirstRuleOf(entry), state.variables[entry.name]);
      continue;
    }
    std::unique_ptr<EmbeddingTable>& table = loadable->tables.emplace_back();
    const auto rows = state.tables.find(entry.name);
    if (rows == state.tables.end()) continue;
    {
      MutexLock lock(replacing_tables_);
      table = NewTable(entry, TableNamed(entry.name).options());
    }
    GP_RETURN_IF_ERROR(table->Restore(rows->second, state.step));
    other_bytes += rows->second.values.byte_size() + BytesOf(rows->second.state);
  }
  loadable->values = std::move(state.variables);
  Detach(loadable->values, other_bytes);
  return loadable;
}

void Parameters::Load(Loadable& state) {
  pending_.reset();
  Overwrite(std::move(state.values));
  for (size_t i = 0; i < variables_.size(); ++i)
    variables_[i].set_state(std::move(state.states[i]));
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (state.tables[i]) {
      std::shared_ptr<EmbeddingTable> other = std::move(state.tables[i]);
      other->set_options(tables_[i]->options());
      other->SetDate(date_);
      other->IndexForOptions();
      MutexLock lock(replacing_tables_);  // Released before the old table is destroyed.
      tables_[i].swap(other);
    } else {
      tables_[i]->JumpTo(state.step);
    }
  }
  ChargeForLateMomentum();
  state.charge.Release();
}

}  // namespace gradpool
