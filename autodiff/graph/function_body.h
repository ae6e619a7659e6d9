// What is inside a function, and the library's own ways of making and binding one.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "autodiff/graph/node.h"
#include "gradpool/autodiff/function.h"

namespace gradpool::autodiff {

struct FunctionBody {
  Types parameters;
  Types results;
  NodeList nodes;  // A placeholder for each parameter, and then only what the outputs need.
  std::vector<Endpoint> outputs;
  std::vector<std::string> callees;  // The functions that its nodes name.
};

// The part of `graph` that computes `outputs` from `inputs`. Throws if that needs a placeholder
// that is not among the inputs.
FunctionBody Extract(const NodeList& graph, const std::vector<Endpoint>& inputs,
                     const std::vector<Endpoint>& outputs);

// Changes a library in ways that its users cannot. If a method throws, `library` may be half
// changed, so edit a copy.
class LibraryEditor {
 public:
  explicit LibraryEditor(FunctionLibrary& library) : library_(library) {}

  void Put(const std::string& name, std::shared_ptr<const FunctionBody> body);
  // Requires that both are there.
  void Link(const std::string& function, const std::string& gradient);
  // Copies those of `names` that `source` has, with their gradients and all that any of them calls.
  void CopyFrom(const FunctionLibrary& source, std::vector<std::string> names);

 private:
  FunctionLibrary::Contents& MutableContents();

  FunctionLibrary& library_;
  FunctionLibrary::Contents* unshared_ = nullptr;
};

// `scope` has the definitions of the callees.
Function Define(const std::string& name, std::shared_ptr<const FunctionBody> body,
                const FunctionLibrary& scope);

// `function` as `library` knows it: defined if it was only named, and with any gradients that have
// been attached there since it was made.
Function Bind(const Function& function, const FunctionLibrary& library);

// Replaces each function among the attributes. Gives nothing if there are none.
std::optional<Attributes> MapFunctions(const Attributes& attributes,
                                       absl::FunctionRef<Function(const Function&)> map);

inline std::optional<Attributes> BindFunctions(const Attributes& attributes,
                                               const FunctionLibrary& library) {
  if (library.empty()) return std::nullopt;
  return MapFunctions(attributes,
                      [&](const Function& function) { return Bind(function, library); });
}

}  // namespace gradpool::autodiff
