#include "tests/conformance/autodiff_cases.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "gradpool/autodiff.h"
#include "nlohmann/json.hpp"
#include "tests/conformance/json_tensor.h"

namespace gradpool::conformance {
namespace {

namespace ad = autodiff;
using ad::Value;
using ad::Values;
using ad::ValueSpan;
using nlohmann::json;
using Scope = std::map<std::string, Value>;

ad::Attribute AttributeFromJson(const std::string& name, const json& value) {
  if (name == "to") return ad::OrThrow(ParseDType(value.get<std::string>()));
  if (value.is_object()) return TensorFromJson(value);
  if (value.is_array()) return value.get<ad::Ints>();
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) return value.get<double>();
  return value.get<int64_t>();
}

Values Lookup(const Scope& scope, const json& names) {
  Values values;
  for (const json& name : names) values.push_back(scope.at(name));
  return values;
}

void Assign(Scope& scope, const json& names, ValueSpan values) {
  for (size_t i = 0; i < names.size(); ++i) scope[names[i]] = values.at(i);
}

// Turns a case's nodes into calls of the library.
class Interpreter {
 public:
  explicit Interpreter(const json& functions) : functions_(functions) {}

  void RunNodes(ad::Context& context, const json& nodes, Scope& scope) {
    for (const json& node : nodes) {
      const Values outputs = RunNode(context, node.at("op"), node.value("attrs", json::object()),
                                     Lookup(scope, node.at("inputs")));
      Assign(scope, node.at("outputs"), outputs);
    }
  }

 private:
  Values RunNode(ad::Context& context, const std::string& op, const json& attrs, ValueSpan inputs) {
    // A branch captures a value once, however many arguments it is, so each gets one of its own.
    Values arguments;
    if (op == "If" || op == "Case") {
      for (const Value& input : inputs.subspan(1)) arguments.push_back(ad::Identity(input));
    }
    const auto branch = [&](const json& name) -> ad::Branch {
      return [&] { return RunBody(context, name, arguments); };
    };
    if (op == "Call") return ad::Call(context, Traced(attrs.at("function"), inputs), inputs);
    if (op == "If") {
      return ad::If(inputs.at(0), branch(attrs.at("then_branch")), branch(attrs.at("else_branch")));
    }
    if (op == "Case") {
      std::vector<ad::Branch> branches;
      for (const json& name : attrs.at("branches")) branches.push_back(branch(name));
      return ad::Case(inputs.at(0), branches);
    }
    if (op == "While") {
      return ad::While(
          context, [&](ValueSpan now) { return RunBody(context, attrs.at("cond"), now).at(0); },
          [&](ValueSpan now) { return RunBody(context, attrs.at("body"), now); }, inputs);
    }
    ad::Operation operation(context, op);
    for (const auto& attr : attrs.items()) {
      operation.SetAttribute(attr.key(), AttributeFromJson(attr.key(), attr.value()));
    }
    return operation.AddInputList(inputs).Execute();
  }

  Values RunBody(ad::Context& context, const std::string& name, ValueSpan arguments) {
    const json& function = functions_.at(name);
    Scope scope;
    Assign(scope, function.at("params"), arguments);
    RunNodes(context, function.at("nodes"), scope);
    return Lookup(scope, function.at("outputs"));
  }

  ad::Function Traced(const std::string& name, ValueSpan arguments) {
    ad::Types types;
    for (const Value& argument : arguments) types.push_back(argument.type());
    return Traced(name, types);
  }

  // A case's functions have no types, so each is traced, and named, for those of its arguments.
  ad::Function Traced(const std::string& name, ad::Types types) {
    std::string full_name = name;
    for (const ad::Type& type : types) full_name += " " + ToString(type);
    ad::Function function = ad::Trace(full_name, types, [&](ad::Context& context, ValueSpan given) {
      return RunBody(context, name, given);
    });
    if (!functions_.at(name).contains("gradient")) return function;
    types.insert(types.end(), function.results().begin(), function.results().end());
    return function.WithGradient(Traced(functions_.at(name).at("gradient"), types));
  }

  const json& functions_;
};

// The case's output, then its gradients, then any second gradients. Gradients may be absent.
Values Compute(ad::Context& context, const json& one_case, Scope scope) {
  const Values sources = Lookup(scope, one_case.at("wrt"));
  std::optional<ad::Tape> outer;
  if (one_case.contains("directions")) outer.emplace(context);
  ad::Tape inner(context);
  for (const Value& source : sources) {
    inner.Watch(source);
    if (outer) outer->Watch(source);
  }
  Interpreter(one_case.at("functions")).RunNodes(context, one_case.at("nodes"), scope);
  Values results = {scope.at(one_case.at("output"))};
  const Values gradients =
      inner.Gradients(context, results, sources, {TensorFromJson(one_case.at("upstream"))});
  results.insert(results.end(), gradients.begin(), gradients.end());
  if (!outer) return results;

  Values products;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i]) continue;
    products.push_back(ad::Sum(gradients[i] * TensorFromJson(one_case.at("directions").at(i))));
  }
  const Values second = outer->Gradients(context, products, sources);
  results.insert(results.end(), second.begin(), second.end());
  return results;
}

Values RunEagerly(const json& one_case) {
  ad::EagerContext context;
  Scope scope;
  for (const auto& input : one_case.at("inputs").items()) {
    scope[input.key()] = context.Import(TensorFromJson(input.value()));
  }
  return Compute(context, one_case, scope);
}

// `declare` gives the shape of an input's placeholder.
Values RunTraced(const json& one_case, PartialShape (*declare)(const Shape&)) {
  ad::TracingContext context;
  Scope scope;
  std::map<std::string, Gradient> feeds;
  for (const auto& input : one_case.at("inputs").items()) {
    const Tensor tensor = TensorFromJson(input.value());
    scope[input.key()] =
        context.Placeholder(input.key(), {tensor.dtype(), declare(tensor.shape())});
    feeds[input.key()] = tensor;
  }
  Values results = Compute(context, one_case, scope);
  std::vector<std::string> fetches;
  for (const Value& result : results) {
    if (!result.is_absent()) fetches.push_back(context.NameOf(result));
  }
  const ad::Graph graph = ad::OrThrow(ad::Graph::Parse(ad::OrThrow(context.graph().Serialize())));
  const std::vector<Gradient> fetched = ad::OrThrow(graph.Run(feeds, fetches));
  auto next = fetched.begin();
  for (Value& result : results) {
    if (!result.is_absent())
      result = std::visit([](const auto& content) { return Value(content); }, *next++);
  }
  return results;
}

absl::Status CheckGradient(const Value& actual, const json& expected, double tolerance) {
  const std::string kind = !actual ? "absent" : actual.is_sparse() ? "sparse" : "dense";
  if (kind != expected.at("kind").get<std::string>()) {
    return FailedPrecondition("it is %s, expected %s", kind,
                              expected.at("kind").get<std::string>());
  }
  if (!actual) return absl::OkStatus();
  if (!actual.is_sparse()) {
    return Compare(actual.tensor(), TensorFromJson(expected.at("value")), tolerance);
  }
  const IndexedSlices wanted = SlicesFromJson(expected);
  const IndexedSlices got = actual.slices();
  for (const int64_t row : got.indices.values<int64_t>()) {
    if (std::ranges::count(wanted.indices.values<int64_t>(), row) == 0) {
      return FailedPrecondition("it names row %d, which is not expected", row);
    }
  }
  return Compare(ad::ToDense(actual).tensor(), ad::ToDense(wanted).tensor(), tolerance);
}

absl::Status Check(const Values& results, const json& one_case, bool eager) {
  const json& expect = one_case.at("expect");
  const double tolerance = one_case.at("tolerance");
  GP_RETURN_IF_ERROR(WithContext(
      Compare(results[0].tensor(), TensorFromJson(expect.at("value")), tolerance), "the value"));
  const json& wrt = one_case.at("wrt");
  const json& gradients =
      expect.at(eager && expect.contains("eager_gradients") ? "eager_gradients" : "gradients");
  for (size_t i = 0; i < wrt.size(); ++i) {
    const std::string source = wrt[i];
    GP_RETURN_IF_ERROR(WithContext(CheckGradient(results[1 + i], gradients.at(i), tolerance),
                                   "the gradient for " + source));
    if (!one_case.contains("directions")) continue;
    const Tensor wanted = TensorFromJson(expect.at("second_gradients").at(i));
    const Value& second = results[1 + wrt.size() + i];
    const Value got = second ? ad::ToDense(second) : ad::ZerosLike(wanted);
    GP_RETURN_IF_ERROR(
        WithContext(Compare(got.tensor(), wanted, tolerance), "the second gradient for " + source));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunAutodiffCase(const json& one_case) {
  const struct {
    const char* name;
    PartialShape (*declare)(const Shape&);
  } kRuns[] = {
      {"eager", nullptr},
      {"traced", [](const Shape& shape) { return PartialShape(shape); }},
      {"traced with unknown dimensions",
       [](const Shape& shape) { return PartialShape(Shape(shape.size(), kUnknownDim)); }},
      {"traced with unknown ranks", [](const Shape&) { return PartialShape(); }},
  };
  for (const auto& run : kRuns) {
    const bool eager = run.declare == nullptr;
    const absl::Status status = ad::Try([&] {
      const Values results = eager ? RunEagerly(one_case) : RunTraced(one_case, run.declare);
      ad::OrThrow(Check(results, one_case, eager));
    });
    GP_RETURN_IF_ERROR(WithContext(status, run.name));
  }
  return absl::OkStatus();
}

}  // namespace gradpool::conformance
