// The calls of Parameters that take no step: rows of tables, and the saved state.
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "model/optimizers/state.h"
#include "model/parameters.h"
#include "model/sizes.h"
#include "model/tables/bulk.h"

namespace gradpool {
namespace {

uint64_t BytesOf(const NamedTensors& tensors) {
  uint64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.byte_size();
  return bytes;
}

Shape RowsShape(const Tensor& ids, const Layout::Entry& table) {
  Shape shape = ids.shape();
  shape.push_back(table.shape.back());
  return shape;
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

std::unique_ptr<EmbeddingTable> Parameters::NewTable(const Layout::Entry& entry) const {
  const ModelSpec& spec = layout_.spec();
  return std::make_unique<EmbeddingTable>(entry.name, spec.tables.at(entry.name),
                                          FirstRuleOf(entry), spec.deterministic, budget_);
}

EmbeddingTable& Parameters::TableNamed(const std::string& name) const {
  return *tables_[layout_.NumberOf(name) - variables_.size()];
}

std::map<std::string, int64_t> Parameters::TableSizes() const {
  std::map<std::string, int64_t> sizes;
  for (const auto& [name, table] : layout_.spec().tables) sizes[name] = TableNamed(name).size();
  return sizes;
}

absl::StatusOr<uint64_t> Parameters::CheckLookup(const NamedTensors& ids) const {
  uint64_t total = 0;
  for (const auto& [name, wanted] : ids) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* table, layout_.FindTable(name));
    if (wanted.dtype() != DType::kInt64) {
      return table->Blame(InvalidArgument("the ids must be int64, not %s", Describe(wanted)));
    }
    const absl::StatusOr<size_t> bytes = ByteSize(table->dtype, RowsShape(wanted, *table));
    GP_RETURN_IF_ERROR(table->Blame(bytes.status()));
    total = SaturatingAdd(total, *bytes);
  }
  return total;
}

absl::StatusOr<NamedTensors> Parameters::Lookup(const NamedTensors& ids, bool create,
                                                int64_t step) {
  GP_RETURN_IF_ERROR(CheckLookup(ids).status());
  // No table changes until all of them have their memory.
  std::vector<EmbeddingTable::Plan> plans;
  plans.reserve(ids.size());
  for (const auto& [name, wanted] : ids) {
    GP_ASSIGN_OR_RETURN(plans.emplace_back(),
                        TableNamed(name).PlanLookup(wanted.values<int64_t>(), create));
  }
  NamedTensors rows;
  auto plan = plans.begin();
  for (const auto& [name, wanted] : ids) {
    const Layout::Entry& table = layout_[layout_.NumberOf(name)];
    Tensor& out = rows[name] = Tensor::Uninitialized(table.dtype, RowsShape(wanted, table));
    TableNamed(name).Lookup(std::move(*plan++), step, out, executor_);
  }
  return rows;
}

uint64_t Parameters::MostGrowth(const NamedGradients& gradients) const {
  uint64_t bytes = 0;
  for (size_t number = layout_.num_variables(); number < layout_.size(); ++number) {
    const Layout::Entry& entry = layout_[number];
    const auto gradient = gradients.find(entry.name);
    if (gradient == gradients.end()) continue;
    bytes += EmbeddingTable::MostGrowth(layout_.spec().tables.at(entry.name), FirstRuleOf(entry),
                                        std::get<IndexedSlices>(gradient->second).indices.size());
  }
  return bytes;
}

absl::Status Parameters::ChargeForCopy(uint64_t bytes, std::string_view what,
                                       Charge& charge) const {
  // A caller that has waited for room is not sent back because a table grew meanwhile.
  GP_ASSIGN_OR_RETURN(charge,
                      charge.bytes() > 0 ? budget_.Hold(bytes) : budget_.TryReserve(bytes, what));
  return absl::OkStatus();
}

absl::Status Parameters::CheckImport(const std::string& table, const TableRows& rows) const {
  GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_.FindTable(table));
  return entry->Blame(CheckRows(*entry, FirstRuleOf(*entry), rows));
}

absl::Status Parameters::Import(const std::string& table, const TableRows& rows, int64_t step) {
  GP_RETURN_IF_ERROR(CheckImport(table, rows));
  return TableNamed(table).Import(rows, step);
}

absl::StatusOr<TableRows> Parameters::Export(const std::string& table, int64_t part, int64_t parts,
                                             bool with_state, Charge& charge) const {
  GP_RETURN_IF_ERROR(layout_.FindTable(table).status());
  if (parts < 1 || part < 0 || part >= parts) {
    return InvalidArgument(
        "part is %d of %d; parts must be at least 1, and part at least 0 and below it", part,
        parts);
  }
  const EmbeddingTable& source = TableNamed(table);
  const EmbeddingTable::Share share = {static_cast<uint64_t>(part), static_cast<uint64_t>(parts)};
  GP_RETURN_IF_ERROR(ChargeForCopy(source.ExportBytes(share, with_state),
                                   "exporting table " + Quote(table), charge));
  return source.Export(share, with_state);
}

absl::StatusOr<ModelState> Parameters::State(Charge& charge) const {
  // The variables and their state are shared, and so cost their size only after the next step.
  ModelState state = {.variables = values_};
  uint64_t bytes = BytesOf(values_);
  for (size_t number = 0; number < variables_.size(); ++number) {
    const Rule* rule = FirstRuleOf(layout_[number]);
    if (rule == nullptr) continue;
    NamedTensors named = variables_[number].NamedState(*rule);
    bytes += BytesOf(named);
    if (!named.empty()) state.optimizer_state[layout_[number].name] = std::move(named);
  }
  for (const auto& table : tables_) bytes += table->SaveBytes();
  GP_RETURN_IF_ERROR(ChargeForCopy(bytes, "a copy of the model's state", charge));
  for (const auto& [name, table] : layout_.spec().tables) {
    state.tables[name] = TableNamed(name).Save();
  }
  return state;
}

absl::Status Parameters::CheckState(const ModelState& state) const {
  if (state.step < 0) return InvalidArgument("step is %d, and must be at least 0", state.step);
  GP_RETURN_IF_ERROR(CheckAssign(state.variables));
  std::vector<std::string> missing;
  for (const auto& [name, outline] : layout_.spec().variables) {
    if (!state.variables.contains(name)) missing.push_back(name);
  }
  if (!missing.empty()) {
    return InvalidArgument("the state needs every variable, and lacks %s", QuoteList(missing));
  }
  for (const auto& [name, named] : state.optimizer_state) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_.FindVariable(name));
    GP_RETURN_IF_ERROR(
        entry->Blame(CheckOptimizerState(FirstRuleOf(*entry), entry->dtype, entry->shape, named)));
  }
  for (const auto& [name, rows] : state.tables) GP_RETURN_IF_ERROR(CheckImport(name, rows));
  return absl::OkStatus();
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
    table = NewTable(entry);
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
      tables_[i] = std::move(state.tables[i]);
    } else {
      tables_[i]->JumpTo(state.step);
    }
  }
  ChargeForLateMomentum();
  state.charge.Release();
}

}  // namespace gradpool
