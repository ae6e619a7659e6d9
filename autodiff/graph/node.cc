#include "autodiff/graph/node.h"

#include <charconv>

#include "absl/strings/str_cat.h"
#include "autodiff/fail.h"
#include "autodiff/names.h"

namespace gradpool::autodiff {

Attributes PlaceholderAttributes(const Type& type) {
  Attributes attributes = {{"dtype", type.dtype}, {"shape", type.shape}};
  if (type.layout == Layout::kSparse) attributes.Set("sparse", true);
  if (type.layout == Layout::kHistory) attributes.Set("history", true);
  return attributes;
}

OutputName::OutputName(std::string_view text) : node(text.substr(0, text.find(':'))) {
  if (node.size() == text.size()) return;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + node.size() + 1, end, output);
  if (error != std::errc() || stop != end || output < 0) {
    Fail("%s is not the name of an output, such as \"node\" or \"node:1\"", Quote(text));
  }
}

int NodeList::Add(Node node) {
  CheckName("node", node.name);
  if (by_name_.contains(node.name)) {
    const std::string stem = node.name;
    int& suffix = last_suffix_[stem];
    while (by_name_.contains(node.name)) node.name = absl::StrCat(stem, "_", ++suffix);
  }
  const int index = static_cast<int>(nodes_.size());
  nodes_.push_back(std::move(node));
  by_name_.emplace(nodes_.back().name, index);
  return index;
}

void NodeList::RemoveFrom(int first) {
  for (; std::ssize(nodes_) > first; nodes_.pop_back()) by_name_.erase(nodes_.back().name);
  last_suffix_.clear();
}

Endpoint NodeList::Find(std::string_view name) const {
  const OutputName parsed(name);
  const auto it = by_name_.find(std::string(parsed.node));
  if (it == by_name_.end()) Fail("the graph has no node %s", Quote(parsed.node));
  const int count = static_cast<int>(nodes_[it->second].outputs.size());
  if (parsed.output >= count) Fail("there is no %s: the node has %d outputs", Quote(name), count);
  return {it->second, parsed.output};
}

std::string NodeList::NameOf(Endpoint endpoint) const {
  const std::string& name = nodes_[endpoint.node].name;
  return endpoint.output == 0 ? name : absl::StrCat(name, ":", endpoint.output);
}

}  // namespace gradpool::autodiff
