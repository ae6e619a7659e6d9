// Local steps on variables that Python keeps.
#include "gradpool/local_steps.h"

#include <future>
#include <optional>
#include <utility>

#include "base/status.h"
#include "gradpool/model.h"
#include "python/binding/arguments.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/module.h"
#include "python/binding/results.h"

namespace gradpool::python {
namespace {

using OwnedSteps = Owned<LocalSteps>;

// How Python says that a copy has ended.
class Filled {
 public:
  Filled() = default;
  Filled(Filled&& other) noexcept : promise_(std::exchange(other.promise_, std::nullopt)) {}
  ~Filled() { Set(absl::InternalError("the copy of the variables from their device has failed")); }

  std::future<absl::Status> future() { return promise_->get_future(); }
  void Set(absl::Status status) {
    if (promise_) std::exchange(promise_, std::nullopt)->set_value(std::move(status));
  }

 private:
  std::optional<std::promise<absl::Status>> promise_{std::in_place};
};

// `keeper()` is a Keeper of gradpool/_local.py. It is a weak reference, since that object owns the
// local steps.
class PythonVariables final : public LocalVariables {
 public:
  explicit PythonVariables(nb::object keeper) : keeper_(std::move(keeper)) {}
  ~PythonVariables() override {
    if (!nb::is_alive()) {
      keeper_.release();
      return;
    }
    const nb::gil_scoped_acquire held;
    keeper_.reset();
  }

  absl::StatusOr<NamedTensors> Read(const std::vector<std::string>& names) override {
    NamedTensors values;
    GP_RETURN_IF_ERROR(Unlocked::Current()->Run(
        [&] { values = FromPython<NamedTensors>(keeper_().attr("_read")(names)); }));
    return values;
  }

  absl::Status Write(const NamedTensors& values) override {
    return Unlocked::Current()->Run([&] { keeper_().attr("_write")(ToPython(values)); });
  }

  absl::StatusOr<std::optional<Copy>> BeginCopy(const std::vector<std::string>& names) override {
    std::optional<Copy> copy;
    GP_RETURN_IF_ERROR(Unlocked::Current()->Run([&] {
      Filled filled;
      std::future<absl::Status> future = filled.future();
      const nb::object arrays = keeper_().attr("_begin_copy")(names, std::move(filled));
      if (!arrays.is_none()) copy = {FromPython<NamedTensors>(arrays), std::move(future)};
    }));
    return copy;
  }

  absl::Status Rebase(const std::vector<std::string>& names) override {
    return Unlocked::Current()->Run([&] { keeper_().attr("_rebase")(names); });
  }

 private:
  nb::object keeper_;
};

}  // namespace

void BindLocalSteps(nb::module_& module) {
  nb::class_<Filled>(module, "Filled").def("__call__", [](Filled& self) {
    self.Set(absl::OkStatus());
  });
  nb::class_<OwnedSteps> steps(module, "LocalSteps");
  module.def(
      "local_steps",
      [](Owned<Model>& model, int64_t every, int64_t fragments, int64_t overlap, bool wait,
         std::optional<std::vector<std::string>> names, nb::object keeper, Timeout timeout) {
        return Owned(CallWith(LocalOptions{every, fragments, overlap, wait, std::move(names),
                                           std::make_shared<PythonVariables>(std::move(keeper))},
                              timeout, model, &Model::OpenLocalSteps));
      });
  module.attr("default_every") = LocalOptions().every;
  steps.def("step", [](OwnedSteps& self, double weight, Metrics metrics, Timeout timeout) {
    CallWith(LocalStepOptions{weight, std::move(metrics)}, timeout, self, &LocalSteps::Step);
  });
  steps.def("merge",
            [](OwnedSteps& self, Timeout timeout) { Call(timeout, self, &LocalSteps::Merge); });
  steps.def("close",
            [](OwnedSteps& self, Timeout timeout) { Call(timeout, self, &LocalSteps::Close); });
  steps.def("reset",
            [](OwnedSteps& self, Timeout timeout) { Call(timeout, self, &LocalSteps::Reset); });
  steps.def_prop_ro("bookmark", [](OwnedSteps& self) { return self->last_merge().bookmark(); });
  steps.def_prop_ro("metrics", [](OwnedSteps& self) { return self->last_merge().metrics; });
  steps.def_prop_ro("local_step", [](OwnedSteps& self) { return self->local_step(); });
}

}  // namespace gradpool::python
