// Mirrors of tables, and a checkpoint's weights to fill them from.
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "base/status.h"
#include "checkpoint/export.h"
#include "gradpool/mirror.h"
#include "python/binding/arguments.h"
#include "python/binding/call.h"
#include "python/binding/module.h"
#include "python/binding/results.h"

namespace gradpool::python {
namespace {

absl::StatusOr<Mirror> MirrorOf(const RowBatches& batches, int64_t step) {
  Mirror mirror;
  for (bool is_first = true;; is_first = false) {
    GP_ASSIGN_OR_RETURN(const std::optional<TableRows> rows, batches());
    if (!rows) return mirror;
    GP_RETURN_IF_ERROR(mirror.Apply({rows->ids, rows->values, {}, is_first, "", step}));
  }
}

// None if the checkpoint is the one that is `known`. A table is read only when it is asked for.
nb::object ReadCheckpoint(const std::string& folder, const std::string& model,
                          const std::string& tag, const std::string& known) {
  const std::optional<checkpoint::Weights> weights = Blocking({}, [&](const CallOptions&) {
    return checkpoint::ReadWeights({.folder = folder, .model = model, .tag = tag}, known);
  });
  if (!weights) return nb::none();
  const SavedModel& saved = weights->model;
  nb::dict fields;
  fields["checkpoint"] = nb::bytes(weights->checkpoint.data(), weights->checkpoint.size());
  fields["step"] = saved.step;
  fields["layout"] = LayoutOf(saved.spec);
  fields["variables"] = ToPython(saved.variables);
  fields["extras"] = ToPython(saved.job.extras);
  fields["read_table"] =
      nb::cpp_function([tables = saved.tables, step = saved.step](const std::string& table) {
        return Blocking({}, [&](const CallOptions&) { return MirrorOf(tables.at(table), step); });
      });
  return fields;
}

}  // namespace

void BindServing(nb::module_& module) {
  nb::class_<Mirror> mirror(module, "Mirror");
  mirror.def(nb::init<>());
  mirror.def("cursor", &Mirror::cursor, nb::call_guard<Unlocked>());
  mirror.def("size", &Mirror::size, nb::call_guard<Unlocked>());
  mirror.def("apply", [](Mirror& self, nb::handle fields) {
    const auto changes = FromPython<TableChanges>(fields);
    Blocking({}, [&](const CallOptions&) { return self.Apply(changes); });
  });
  mirror.def("contents", [](const Mirror& self) {
    const std::optional<TableChanges> all = [&] {
      const Unlocked unlocked;
      return self.Contents();
    }();
    return all ? nb::object(ToPython(*all)) : nb::none();
  });
  mirror.def("lookup", [](const Mirror& self, nb::handle ids, nb::handle otherwise) {
    const auto wanted = FromPython<Tensor>(ids);
    const auto row = FromPython<Tensor>(otherwise);
    return ToPython(Blocking({}, [&](const CallOptions&) { return self.Lookup(wanted, row); }));
  });
  module.def("read_checkpoint", [](nb::handle folder, const std::string& model,
                                   const std::string& tag, nb::handle known) {
    return ReadCheckpoint(FromPython<std::string>(folder), model, tag,
                          FromPython<std::string>(known));
  });
}

}  // namespace gradpool::python
