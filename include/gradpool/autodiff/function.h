// Named pieces of graph, and the libraries that hold them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

class Function;
struct FunctionBody;

// Functions by name, and which of them is the gradient of which. Copies are cheap and independent.
class FunctionLibrary {
 public:
  // Adds `function`, the functions that it calls, and the gradients attached to any of them. Adding
  // what is already there changes nothing, and never detaches a gradient.
  //
  // InvalidArgument for a function with no definition, for a different function under a name in
  // use, and for a second gradient of one function. A failure changes nothing.
  absl::Status Add(const Function& function);
  // Also attaches `gradient`, which then replaces the true gradient in every call. It takes the
  // function's arguments and then a gradient for each result, and gives one for each argument.
  // InvalidArgument if their number, dtypes or shapes do not fit. What it gives for an argument
  // that is not a float may be of any type.
  absl::Status Add(const Function& function, const Function& gradient);

  std::optional<Function> Find(std::string_view name) const;

  bool empty() const { return contents_ == nullptr; }
  size_t size() const;
  // In order of name.
  std::vector<std::string> names() const;
  // From a function's name to its gradient's.
  std::map<std::string, std::string> gradients() const;

 private:
  friend class Function;
  friend class LibraryEditor;
  struct Contents;

  std::shared_ptr<const Contents> contents_;
};

// An immutable function, complete with all that it calls. Trace and Graph::ToFunction make them.
// Thread-safe, and cheap to copy.
class Function {
 public:
  // The null function.
  Function() = default;
  // Only a name. An op that gets it as an attribute looks it up in its context's library.
  static Function Named(std::string name);

  const std::string& name() const { return name_; }
  bool is_defined() const { return body_ != nullptr; }

  // These throw unless the function is defined.
  const Types& parameters() const;
  const Types& results() const;
  Function WithName(const std::string& name) const;
  // See FunctionLibrary::Add.
  Function WithGradient(const Function& gradient) const;

  std::optional<Function> gradient() const;

  // For the library's own use.
  const FunctionBody& body() const;
  const FunctionLibrary& library() const { return library_; }

 private:
  friend class FunctionLibrary;

  std::string name_;
  std::shared_ptr<const FunctionBody> body_;
  FunctionLibrary library_;  // Holds this function too.
};

}  // namespace gradpool::autodiff
