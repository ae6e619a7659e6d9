#include "autodiff/graph/function_body.h"

#include <algorithm>
#include <map>

#include "autodiff/fail.h"
#include "base/text/text.h"

namespace gradpool::autodiff {

FunctionBody Extract(const NodeList& graph, const std::vector<Endpoint>& inputs,
                     const std::vector<Endpoint>& outputs) {
  const std::vector<Node>& nodes = graph.nodes();
  FunctionBody body;
  std::map<Endpoint, int> parameters;
  for (const Endpoint input : inputs) {
    const Type& type = graph.TypeOf(input);
    const int index = body.nodes.Add(
        {nodes[input.node].name, &FindOp("Placeholder"), {}, PlaceholderAttributes(type), {type}});
    if (!parameters.emplace(input, index).second) {
      Fail("%s is given as an input twice", Quote(graph.NameOf(input)));
    }
    body.parameters.push_back(type);
  }

  std::vector<bool> needed(nodes.size());
  const auto need = [&](Endpoint endpoint) {
    if (!parameters.contains(endpoint)) needed[endpoint.node] = true;
  };
  std::ranges::for_each(outputs, need);
  for (size_t i = nodes.size(); i-- > 0;) {
    if (needed[i]) std::ranges::for_each(nodes[i].inputs, need);
  }

  std::vector<int> new_index(nodes.size());
  const auto moved = [&](Endpoint endpoint) -> Endpoint {
    const auto parameter = parameters.find(endpoint);
    if (parameter != parameters.end()) return {parameter->second, 0};
    return {new_index[endpoint.node], endpoint.output};
  };
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!needed[i]) continue;
    Node node = nodes[i];
    if (node.is_placeholder()) Fail("placeholder %s is needed but not given", Quote(node.name));
    if (node.is_run_count()) {
      Fail(
          "a function would draw the same random numbers at every call, since only a graph has a "
          "RunCount; pass it a key as an argument, and in C++ make its Random from that");
    }
    std::ranges::transform(node.inputs, node.inputs.begin(), moved);
    MapFunctions(node.attributes, [&](const Function& callee) {
      body.callees.push_back(callee.name());
      return callee;
    });
    new_index[i] = body.nodes.Add(std::move(node));
  }
  for (const Endpoint output : outputs) {
    body.outputs.push_back(moved(output));
    body.results.push_back(graph.TypeOf(output));
  }
  return body;
}

std::optional<Attributes> MapFunctions(const Attributes& attributes,
                                       absl::FunctionRef<Function(const Function&)> map) {
  std::optional<Attributes> mapped;
  const auto replace = [&](const std::string& name, Attribute value) {
    if (!mapped) mapped = attributes;
    mapped->Set(name, std::move(value));
  };
  for (const auto& [name, value] : attributes.entries()) {
    if (const auto* function = std::get_if<Function>(&value)) {
      replace(name, map(*function));
    } else if (const auto* list = std::get_if<std::vector<Function>>(&value)) {
      std::vector<Function> functions(list->size());
      std::ranges::transform(*list, functions.begin(), map);
      replace(name, std::move(functions));
    }
  }
  return mapped;
}

}  // namespace gradpool::autodiff
