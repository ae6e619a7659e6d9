#include <string>
#include <vector>

#include "gradpool/model.h"
#include "python/binding/arguments.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/module.h"
#include "python/binding/results.h"
#include "spec/tables.h"

namespace gradpool::python {
namespace {

using OwnedModel = Owned<Model>;
using Names = std::optional<std::vector<std::string>>;
using Parts = std::vector<int64_t>;
using Since = std::optional<Bookmark>;

struct HandOfBatches {
  std::shared_ptr<client::Hand> hand;
};

// The options that few pushes have.
void ReadRiders(const nb::dict& fields, PushOptions& options) {
  if (fields.contains("scheduled"))
    options.scheduled = nb::cast<HyperparametersByGroup>(fields["scheduled"]);
  if (fields.contains("extras")) options.extras = FromPython<Extras>(fields["extras"]);
  if (fields.contains("since")) options.since = nb::cast<Bookmark>(fields["since"]);
  options.keeps_variables = fields.contains("keeps_variables");
  if (fields.contains("deposits"))
    options.deposits = nb::cast<std::vector<uint64_t>>(fields["deposits"]);
  if (fields.contains("hand")) options.hand = nb::cast<HandOfBatches&>(fields["hand"]).hand;
}

void BindTraining(nb::class_<OwnedModel>& model) {
  model.def("pull", [](OwnedModel& self, const Nesting& nesting, Names names,
                       std::optional<int64_t> min_step, Timeout timeout, Since since,
                       bool is_rounded, std::map<std::string, std::string> changes) {
    return ToPython(
        CallWith(PullOptions{std::move(names), min_step, {}, since, is_rounded, std::move(changes)},
                 timeout, self, &Model::Pull),
        nesting);
  });
  model.def("push", [](OwnedModel& self, nb::handle gradients, int64_t local_step, double weight,
                       Metrics metrics, HyperparametersByGroup values, Timeout timeout) {
    return ToPython(CallWith(PushOptions{weight, std::move(metrics), std::move(values)}, timeout,
                             self, &Model::Push, FromPython<NamedGradients>(gradients),
                             local_step));
  });
  model.def(
      "step", [](OwnedModel& self, const Nesting& nesting, nb::handle gradients, int64_t local_step,
                 double weight, Metrics metrics, HyperparametersByGroup values, Names names,
                 Timeout timeout, const std::optional<nb::dict>& riders) {
        PushOptions options = {weight, std::move(metrics), std::move(values), std::move(names)};
        if (riders) ReadRiders(*riders, options);
        return ToPython(CallWith(std::move(options), timeout, self, &Model::Step,
                                 FromPython<NamedGradients>(gradients), local_step),
                        nesting);
      });
  model.def("deposit", [](OwnedModel& self, nb::handle gradients, Timeout timeout) {
    return Call(timeout, self, &Model::Deposit, FromPython<NamedGradients>(gradients));
  });
  model.def("take_hand", [](OwnedModel& self) { return HandOfBatches{self->TakeHand()}; });
  model.def("loader", [](OwnedModel& self, nb::handle dataset, const std::string& name) {
    return Owned(Unwrap(self->OpenLoader(FromPython<Dataset>(dataset), name)));
  });
  model.def("edit", [](OwnedModel& self, nb::handle variables, nb::handle masks, nb::handle extras,
                       Since only_at, Timeout timeout) {
    return CallWith(
        EditOptions{FromPython<NamedTensors>(masks), FromPython<Extras>(extras), only_at}, timeout,
        self, &Model::Edit, FromPython<NamedTensors>(variables));
  });
  model.def("gradient_buffers", [](OwnedModel& self, const Nesting& nesting, const Names& names) {
    return nesting.Nest(
        Blocking({}, [&](const CallOptions&) { return self->GradientBuffers(names); }));
  });
  model.def("skip", [](OwnedModel& self, int64_t local_step, Timeout timeout) {
    return ToPython(Call(timeout, self, &Model::Skip, local_step));
  });
  model.def("take", [](OwnedModel& self, Timeout timeout) {
    return ToPython(Call(timeout, self, &Model::Take));
  });
  model.def("assign", [](OwnedModel& self, nb::handle variables, Timeout timeout) {
    return Call(timeout, self, &Model::Assign, FromPython<NamedTensors>(variables));
  });
}

void BindTables(nb::class_<OwnedModel>& model) {
  model.def("lookup", [](OwnedModel& self, nb::handle ids, bool create, nb::handle defaults,
                         Timeout timeout) {
    return ToPython(CallWith(LookupOptions{create, {}, FromPython<NamedTensors>(defaults)}, timeout,
                             self, &Model::Lookup, FromPython<NamedTensors>(ids)));
  });
  model.def("import_rows",
            [](OwnedModel& self, const std::string& table, nb::handle rows, Timeout timeout) {
              Call(timeout, self, &Model::ImportRows, table, FromPython<TableRows>(rows));
            });
  model.def("export_rows", [](OwnedModel& self, const std::string& table, bool with_state,
                              int64_t part, int64_t parts, Timeout timeout) {
    return ToPython(
        CallWith(ExportOptions{with_state, part, parts}, timeout, self, &Model::ExportRows, table));
  });
  model.def("changes", [](OwnedModel& self, const std::string& table, const std::string& since,
                          Timeout timeout) {
    return ToPython(Call(timeout, self, &Model::Changes, table, since));
  });
  model.def("delete_rows",
            [](OwnedModel& self, const std::string& table, nb::handle ids, Timeout timeout) {
              Call(timeout, self, &Model::DeleteRows, table, FromPython<Tensor>(ids));
            });
  model.def("reconfigure_table", [](OwnedModel& self, const std::string& table, nb::handle fields,
                                    const std::vector<std::string>& names, Timeout timeout) {
    const auto values = FromPython<Table>(fields);
    const std::function<void(Table&)> edit = [&](Table& options) {
      CopyOptions(values, names, options);
    };
    Call(timeout, self, &Model::ReconfigureTable, table, edit);
  });
}

void BindCoordination(nb::class_<OwnedModel>& model) {
  model.def("leave", [](OwnedModel& self, Timeout timeout) { Call(timeout, self, &Model::Leave); });
  model.def("claim", [](OwnedModel& self, const std::string& key, Timeout timeout) {
    return Call(timeout, self, &Model::Claim, key);
  });
  model.def("begin_task",
            [](OwnedModel& self, const std::string& key, bool wait, Since since, Timeout timeout) {
              const TaskClaim claim =
                  CallWith(TaskOptions{wait, since}, timeout, self, &Model::BeginTask, key);
              return nb::make_tuple(claim.won, claim.job);
            });
  model.def("finish_task",
            [](OwnedModel& self, const std::string& key, Since since, Timeout timeout) {
              CallWith(TaskOptions{.since = since}, timeout, self, &Model::FinishTask, key);
            });
  model.def("abandon_task", [](OwnedModel& self, const std::string& key, Timeout timeout) {
    Call(timeout, self, &Model::AbandonTask, key);
  });
  model.def("claim_part", [](OwnedModel& self, const std::string& key, int64_t parts,
                             const Parts& finished, Timeout timeout) {
    return ToPython(Call(timeout, self, &Model::ClaimPart, key, parts, finished));
  });
  model.def("finish_parts", [](OwnedModel& self, const std::string& key, int64_t parts,
                               const Parts& finished, Timeout timeout) {
    Call(timeout, self, &Model::FinishParts, key, parts, finished);
  });
}

void BindState(nb::class_<OwnedModel>& model) {
  model.def("set_hyperparameters", [](OwnedModel& self, const Hyperparameters& values,
                                      const std::string& group, Timeout timeout) {
    Call(timeout, self, &Model::SetHyperparameters, values, group);
  });
  model.def("reconfigure", [](OwnedModel& self, nb::handle fields, Timeout timeout) {
    Call(timeout, self, &Model::Reconfigure, ReadSettingsEdit(fields));
  });
  model.def("state_dict", [](OwnedModel& self, Timeout timeout) {
    return ToPython(Call(timeout, self, &Model::StateDict));
  });
  model.def("load_state_dict", [](OwnedModel& self, nb::handle state, Timeout timeout) {
    Call(timeout, self, &Model::LoadStateDict, FromPython<ModelState>(state));
  });
  model.def("checkpoint", [](OwnedModel& self, const std::string& tag, Timeout timeout) {
    return Call(timeout, self, &Model::Checkpoint, tag);
  });
  model.def("info", [](OwnedModel& self, Timeout timeout) {
    return ToPython(Call(timeout, self, &Model::Info));
  });
}

}  // namespace

void BindModel(nb::module_& module) {
  const nb::class_<HandOfBatches> hand(module, "Hand");
  nb::class_<OwnedModel> model(module, "Model");
  model.def_prop_ro("name", [](OwnedModel& self) { return self->name(); });
  model.def_prop_ro("created", [](OwnedModel& self) { return self->created(); });
  model.def("warm_start", [](OwnedModel& self) { return ToPython(self->warm_start()); });
  model.def("layout", [](OwnedModel& self) { return LayoutOf(self->spec()); });
  BindTraining(model);
  BindTables(model);
  BindCoordination(model);
  BindState(model);
}

}  // namespace gradpool::python
