// gradpool._native: the C++ client and server, with plain dicts for structs. The classes that users
// see, with their argument checks and documentation, are in the package.
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text/text.h"
#include "base/version.h"
#include "gradpool/client.h"
#include "gradpool/server.h"
#include "python/binding/arguments.h"
#include "python/binding/arrays.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/module.h"
#include "python/binding/nesting.h"
#include "python/binding/results.h"
#include "spec/comparison.h"

namespace gradpool::python {
namespace {

using Text = std::optional<std::string>;

template <typename G>
void BindAccumulator(nb::module_& module, const char* name) {
  using Handle = BasicAccumulator<G>;
  using Self = Owned<Handle>;
  nb::class_<Self> accumulator(module, name);
  accumulator.def_prop_ro("name", [](Self& self) { return self->name(); });
  accumulator.def_prop_ro("created", [](Self& self) { return self->created(); });
  accumulator.def("apply", [](Self& self, nb::handle gradient, int64_t step, Timeout timeout) {
    return Call(timeout, self, &Handle::Apply, std::get<G>(FromPython<Gradient>(gradient)), step);
  });
  accumulator.def("take", [](Self& self, int64_t num_required, Timeout timeout) {
    return ToPython(Gradient(Call(timeout, self, &Handle::Take, num_required)));
  });
  accumulator.def("set_global_step", [](Self& self, int64_t step, Timeout timeout) {
    Call(timeout, self, &Handle::SetGlobalStep, step);
  });
  accumulator.def("info", [](Self& self, Timeout timeout) {
    return ToPython(Call(timeout, self, &Handle::Info));
  });
}

template <typename Method, typename Spec>
auto Open(Owned<Client>& client, Method method, const std::string& name, const Spec& spec,
          int if_exists, Timeout timeout, const std::string& warm_start = "") {
  const OpenOptions options = {static_cast<IfExists>(if_exists), {}, warm_start};
  return Owned(CallWith(options, timeout, client, method, name, spec));
}

// Joins, and compares the few fields that the caller gave with those that are stored.
Owned<Model> JoinModel(Owned<Client>& client, const std::string& name, nb::handle fields,
                       Timeout timeout) {
  Owned<Model> model(Call(timeout, client, &Client::JoinModel, name));
  ModelSpec wanted = model->spec();
  Read(fields, wanted);
  Blocking(timeout, [&](const CallOptions&) {
    const std::string context = "model " + Quote(name);
    const auto warnings = CheckJoin(model->spec(), wanted);
    if (!warnings.ok()) return WithContext(warnings.status(), context);
    for (const std::string& warning : *warnings) Warn(absl::StrCat(context, ": ", warning));
    return absl::OkStatus();
  });
  return model;
}

void BindClient(nb::module_& module) {
  using Self = Owned<Client>;
  nb::class_<Self> client(module, "Client");
  client.def_prop_ro("address", [](Self& self) { return self->address(); });
  client.def_prop_ro("worker", [](Self& self) { return self->worker(); });
  client.def_prop_ro("transport", [](Self& self) { return TransportName(self->transport()); });
  client.def("accumulator", [](Self& self, const std::string& name, nb::handle fields,
                               int if_exists, Timeout timeout) {
    return Open(self, &Client::OpenAccumulator, name, FromPython<AccumulatorSpec>(fields),
                if_exists, timeout);
  });
  client.def("sparse_accumulator", [](Self& self, const std::string& name, nb::handle fields,
                                      int if_exists, Timeout timeout) {
    return Open(self, &Client::OpenSparseAccumulator, name, FromPython<AccumulatorSpec>(fields),
                if_exists, timeout);
  });
  client.def("model", [](Self& self, const std::string& name, nb::handle fields, int if_exists,
                         const std::string& warm_start, Timeout timeout) {
    return Open(self, &Client::OpenModel, name, FromPython<ModelSpec>(fields), if_exists, timeout,
                warm_start);
  });
  client.def("join_model", JoinModel);
  client.def("delete", [](Self& self, const std::string& name, Timeout timeout) {
    Call(timeout, self, &Client::Delete, name);
  });
  client.def("info", [](Self& self, Timeout timeout) {
    return ToPython(Call(timeout, self, &Client::Info));
  });
  client.def("checkpoint", [](Self& self, const std::string& tag, Timeout timeout) {
    return ToPython(Call(timeout, self, &Client::Checkpoint, tag));
  });
  client.def("list_checkpoints", [](Self& self, Timeout timeout) {
    return ToPython(Call(timeout, self, &Client::ListCheckpoints));
  });
  client.def("restore", [](Self& self, const std::string& name, std::optional<int64_t> checkpoint,
                           const std::string& tag, Timeout timeout) {
    return ToPython(
        CallWith(RestoreOptions{checkpoint, tag}, timeout, self, &Client::Restore, name));
  });
  client.def("stop_server", [](Self& self, bool force, Timeout timeout) {
    Call(timeout, self, force ? &Client::ForceStopServer : &Client::StopServer);
  });
  client.def("close", [](Self& self) {
    const Unlocked unlocked;
    self->Close();
  });

  module.def("connect", [](const std::string& address, nb::handle fields, const Text& transport,
                           const Text& compression, Timeout default_timeout, Timeout timeout) {
    ClientOptions options = {.on_warning = Warn, .on_notice = Notify};
    Read(fields, options);
    if (transport) options.transport = Unwrap(ParseTransport(*transport));
    if (compression) options.compression = Unwrap(ParseCompression(*compression));
    options.timeout = default_timeout.value_or(options.timeout);
    return Owned(Blocking(
        timeout, [&](const CallOptions& call) { return Connect(address, options, call); }));
  });
}

void BindServer(nb::module_& module) {
  using Self = Owned<Server>;
  nb::class_<Self> server(module, "Server");
  server.def_prop_ro("address", [](Self& self) { return self->address(); });
  server.def_prop_ro("metrics_address", [](Self& self) { return self->metrics_address(); });
  server.def("close", [](Self& self) {
    const Unlocked unlocked;
    self->Close();
  });
  server.def("wait",
             [](Self& self) { Blocking({}, [&](const CallOptions&) { return self->Wait(); }); });

  module.def("start_server", [](nb::handle fields, const Text& max_memory, const Text& max_disk) {
    auto options = FromPython<ServerOptions>(fields);
    if (max_memory) options.max_memory = Unwrap(ParseBytes(*max_memory));
    if (max_disk) options.max_disk = Unwrap(ParseBytes(*max_disk));
    return Owned(Blocking({}, [&](const CallOptions&) { return Server::Start(options); }));
  });
}

// The dtype to which this compression rounds the variables that a step returns, if any.
Text RoundingOf(const std::string& compression) {
  const std::optional<DType> dtype = Unwrap(ParseCompression(compression)).round_to;
  return dtype ? Text(DTypeName(*dtype)) : std::nullopt;
}

bool IsPacking(const std::string& compression) {
  return Unwrap(ParseCompression(compression)).gradients != Compression::Gradients::kWhole;
}

}  // namespace
}  // namespace gradpool::python

NB_MODULE(_native, module) {
  namespace python = gradpool::python;
  // Handles that daemon threads hold are still alive at exit, and are no leak.
  nanobind::set_leak_warnings(false);
  module.attr("version") = gradpool::kVersion;
  python::BindArrays(module);
  python::BindDescriptions(module);
  python::BindInterrupter(module);
  python::BindNesting(module);
  python::BindAccumulator<gradpool::Tensor>(module, "Accumulator");
  python::BindAccumulator<gradpool::IndexedSlices>(module, "SparseAccumulator");
  python::BindLoader(module);
  python::BindModel(module);
  python::BindLocalSteps(module);
  python::BindOverlay(module);
  python::BindServing(module);
  python::BindGrouping(module);
  python::BindPooling(module);
  python::BindClient(module);
  python::BindServer(module);
  module.def("rounding_of", python::RoundingOf);
  module.def("is_packing", python::IsPacking);
}
