#include <algorithm>
#include <string>
#include <vector>

#include "autodiff/graph/function_body.h"
#include "base/status.h"
#include "gradpool/autodiff.h"
#include "gradpool/v1/graph.pb.h"
#include "tests/fuzz/targets.h"
#include "tests/fuzz/text_format.h"

namespace gradpool::fuzz {
namespace {

using autodiff::Graph;
using autodiff::Node;
using autodiff::Type;

// Any other exception of ours or of the standard library's is a fault.
void CheckIsRefusal(const absl::Status& status) {
  GP_CHECK(!absl::IsUnknown(status) && !absl::IsInternal(status));
}

bool IsSmall(const Type& type) {
  if (!type.shape.has_rank()) return false;
  double elements = 1;
  for (const int64_t dim : type.shape.dims()) elements *= std::max(static_cast<double>(dim), 2.0);
  return elements <= 4096;
}

bool IsQuick(const std::vector<Node>& nodes) {
  return std::ranges::all_of(nodes, [](const Node& node) {
    return node.op->name != "While" && std::ranges::all_of(node.outputs, IsSmall);
  });
}

// A valid graph may loop for ever, or fill the memory.
bool IsQuick(const Graph& graph) {
  return IsQuick(graph.node_list().nodes()) &&
         std::ranges::all_of(graph.functions().names(), [&](const std::string& name) {
           const autodiff::Function function = graph.functions().Find(name).value();
           return function.body().callees.empty() && IsQuick(function.body().nodes.nodes());
         });
}

// The kernels rely on what Parse has checked.
void RunEveryNode(const Graph& graph) {
  if (!IsQuick(graph)) return;
  NamedGradients feeds;
  std::vector<std::string> fetches;
  for (const Node& node : graph.node_list().nodes()) {
    if (node.outputs.empty()) continue;
    const Type& type = node.outputs[0];
    if (node.is_placeholder()) {
      Shape shape = type.shape.dims();
      std::ranges::replace(shape, kUnknownDim, 2);
      feeds[node.name] = Tensor::Full(type.dtype, shape, 1);
    }
    fetches.push_back(node.name);
  }
  CheckIsRefusal(graph.Run(feeds, fetches).status());
}

// Of the last node, for each placeholder.
absl::StatusOr<Graph> WithGradients(const Graph& graph) {
  return autodiff::Try([&] {
    autodiff::TracingContext context(graph);
    const std::vector<Node>& nodes = graph.node_list().nodes();
    autodiff::Values sources;
    for (const Node& node : nodes) {
      if (node.is_placeholder() && IsFloat(node.outputs[0].dtype)) {
        sources.push_back(context.Find(node.name));
      }
    }
    if (!sources.empty()) context.AddGradients(Sum(context.Find(nodes.back().name)), sources);
    return context.graph();
  });
}

}  // namespace

bool ReadGraph(std::string_view input) {
  const absl::StatusOr<Graph> graph =
      Graph::Parse(FromTextFormat<v1::Graph>(input).value_or(std::string(input)));
  if (!graph.ok()) {
    GP_CHECK(absl::IsInvalidArgument(graph.status()));
    return false;
  }
  const std::string bytes = graph->Serialize().value();
  GP_CHECK(Graph::Parse(bytes).value().Serialize().value() == bytes);

  const absl::StatusOr<Graph> extended = WithGradients(*graph);
  CheckIsRefusal(extended.status());
  RunEveryNode(extended.ok() && IsQuick(*extended) ? *extended : *graph);
  return true;
}

}  // namespace gradpool::fuzz
