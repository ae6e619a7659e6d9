// The nodes of a graph.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "autodiff/op.h"

namespace gradpool::autodiff {

struct Node {
  std::string name;
  const Op* op;
  absl::InlinedVector<Endpoint, 2> inputs;
  Attributes attributes;  // Functions are only named here; a library has their definitions.
  Types outputs;

  bool is_placeholder() const { return op->name == "Placeholder"; }
  bool is_run_count() const { return op->name == "RunCount"; }
};

Attributes PlaceholderAttributes(const Type& type);

// "node:1" in its two parts. Throws if what follows a colon is not a number.
struct OutputName {
  explicit OutputName(std::string_view text);

  std::string_view node;
  int output = 0;
};

// Nodes with unique names, each after its inputs.
class NodeList {
 public:
  // Gives the node's index. A name that is taken gets a suffix; one that is not valid throws.
  int Add(Node node);
  void RemoveFrom(int first);

  // Throws if there is no such output.
  Endpoint Find(std::string_view name) const;
  std::string NameOf(Endpoint endpoint) const;
  const Type& TypeOf(Endpoint endpoint) const {
    return nodes_[endpoint.node].outputs[endpoint.output];
  }

  const std::vector<Node>& nodes() const { return nodes_; }

 private:
  std::vector<Node> nodes_;
  absl::flat_hash_map<std::string, int> by_name_;
  absl::flat_hash_map<std::string, int> last_suffix_;
};

}  // namespace gradpool::autodiff
