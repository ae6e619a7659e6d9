#include "gradpool/autodiff/graph.h"

#include <algorithm>

#include "autodiff/fail.h"
#include "autodiff/graph/replay.h"
#include "autodiff/types.h"
#include "base/text/text.h"

namespace gradpool::autodiff {
namespace {

std::vector<Endpoint> FindAll(const NodeList& nodes, const std::vector<std::string>& names) {
  std::vector<Endpoint> endpoints;
  endpoints.reserve(names.size());
  for (const std::string& name : names) endpoints.push_back(nodes.Find(name));
  return endpoints;
}

Value CheckedFeed(const Gradient& feed, const Type& expected) {
  Value value = FromGradient(feed);
  if (!Compatible(value.type(), expected)) {
    Fail("got %s, expected %s", ToString(value.type()), ToString(expected));
  }
  return value;
}

Gradient CheckedFetch(const Value& value) {
  if (!value.is_sparse() && value.tensor().is_outline()) Fail("it has a shape but no elements");
  return value.tensor_or_slices();
}

}  // namespace

Graph::Graph() : nodes_(std::make_unique<NodeList>()) {}

Graph::Graph(const Graph& other)
    : nodes_(std::make_unique<NodeList>(*other.nodes_)),
      functions_(other.functions_),
      runs_(other.runs_.load()) {}

Graph& Graph::operator=(const Graph& other) {
  if (this == &other) return *this;
  nodes_ = std::make_unique<NodeList>(*other.nodes_);
  functions_ = other.functions_;
  runs_ = other.runs_.load();
  return *this;
}

Graph::~Graph() = default;

std::vector<Graph::NodeSummary> Graph::nodes() const {
  std::vector<NodeSummary> summaries;
  for (const Node& node : nodes_->nodes()) summaries.push_back({node.name, node.op->name});
  return summaries;
}

absl::StatusOr<Function> Graph::ToFunction(const std::string& name,
                                           const std::vector<std::string>& inputs,
                                           const std::vector<std::string>& outputs) const {
  return Try([&] {
    FunctionBody body = Extract(*nodes_, FindAll(*nodes_, inputs), FindAll(*nodes_, outputs));
    return Define(name, std::make_shared<FunctionBody>(std::move(body)), functions_);
  });
}

absl::StatusOr<std::vector<Gradient>> Graph::Run(const std::map<std::string, Gradient>& feeds,
                                                 const std::vector<std::string>& fetches) const {
  return Try([&] {
    std::vector<Endpoint> inputs;
    Values arguments;
    for (const auto& feed : feeds) {
      inputs.push_back(nodes_->Find(feed.first));
      arguments.push_back(
          Explained([&] { return CheckedFeed(feed.second, nodes_->TypeOf(inputs.back())); },
                    [&] { return "feed " + Quote(feed.first); }));
    }
    const int64_t run = runs_++;
    for (int i = 0; i < std::ssize(nodes_->nodes()); ++i) {
      if (!nodes_->nodes()[i].is_run_count() || std::ranges::count(inputs, Endpoint{i}) > 0)
        continue;
      inputs.push_back({i});
      arguments.push_back(Tensor::Scalar(run));
    }
    EagerContext context;
    const FunctionBody body = Extract(*nodes_, inputs, FindAll(*nodes_, fetches));
    const Values values = Replay(context, body, functions_, "", arguments);
    std::vector<Gradient> results;
    results.reserve(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      results.push_back(Explained([&] { return CheckedFetch(values[i]); },
                                  [&] { return "fetch " + Quote(fetches[i]); }));
    }
    return results;
  });
}

}  // namespace gradpool::autodiff
