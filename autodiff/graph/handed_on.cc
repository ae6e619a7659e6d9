#include "autodiff/graph/handed_on.h"

#include <map>
#include <string>

#include "autodiff/graph/function_body.h"

namespace gradpool::autodiff {
namespace {

// For each of some values, the parameter that it is, or kComputed.
using Origins = std::vector<int>;

class OriginFinder {
 public:
  explicit OriginFinder(const FunctionLibrary& library) : library_(library) {}

  Origins OfResults(const FunctionBody& body) {
    std::vector<Origins> by_node;
    const auto at = [&](absl::Span<const Endpoint> endpoints) {
      Origins origins;
      for (const auto [node, output] : endpoints) origins.push_back(by_node[node][output]);
      return origins;
    };
    for (const Node& node : body.nodes.nodes()) {
      const auto index = static_cast<int>(by_node.size());
      by_node.push_back(index < std::ssize(body.parameters) ? Origins{index}
                                                            : OfOutputs(node, at(node.inputs)));
      by_node.back().resize(node.outputs.size(), kComputed);
    }
    return at(body.outputs);
  }

 private:
  // Functions that are nested deeper than this cannot run.
  static constexpr int kMaxDepth = 256;

  // Here and below, the outputs past the end of the result are computed.
  Origins OfOutputs(const Node& node, const Origins& inputs) {
    const std::string& op = node.op->name;
    const auto function = [&](const char* name) { return node.attributes.Get<Function>(name); };
    if (op == "Identity") return inputs;
    if (op == "While") return OfLoop(function("body"), inputs);
    if (op == "If") return OfBranches({function("then_branch"), function("else_branch")}, inputs);
    if (op == "Case") {
      return OfBranches(node.attributes.Get<std::vector<Function>>("branches"), inputs);
    }
    if (op != "Call" || Bind(function("function"), library_).gradient()) return {};
    return OfCall(function("function"), inputs);
  }

  Origins OfCall(const Function& callee, absl::Span<const int> arguments) {
    Origins origins = OfCallee(callee);
    for (int& origin : origins) {
      if (origin != kComputed) origin = arguments[origin];
    }
    return origins;
  }

  Origins OfBranches(const std::vector<Function>& branches, absl::Span<const int> inputs) {
    Origins common = OfCall(branches[0], inputs.subspan(1));
    for (size_t b = 1; b < branches.size(); ++b) {
      Origins other = OfCall(branches[b], inputs.subspan(1));
      other.resize(common.size(), kComputed);
      for (size_t i = 0; i < common.size(); ++i) {
        if (other[i] != common[i]) common[i] = kComputed;
      }
    }
    return common;
  }

  Origins OfLoop(const Function& body, const Origins& variables) {
    Origins origins = OfCallee(body);
    for (int i = 0; i < std::ssize(origins); ++i) {
      origins[i] = origins[i] == i ? variables[i] : kComputed;
    }
    return origins;
  }

  // Looks into each function once. A recursive call finds the entry still empty.
  Origins OfCallee(const Function& callee) {
    const auto [entry, is_new] = known_.try_emplace(callee.name());
    if (is_new && depth_ < kMaxDepth) {
      ++depth_;
      entry->second = OfResults(Bind(callee, library_).body());
      --depth_;
    }
    return entry->second;
  }

  const FunctionLibrary& library_;
  std::map<std::string, Origins> known_;
  int depth_ = 0;
};

}  // namespace

std::vector<int> HandedOn(const Function& function) {
  return OriginFinder(function.library()).OfResults(function.body());
}

}  // namespace gradpool::autodiff
