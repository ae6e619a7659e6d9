#include "gradpool/autodiff/function.h"

#include <algorithm>
#include <set>

#include "autodiff/fail.h"
#include "autodiff/graph/encode.h"
#include "autodiff/graph/function_body.h"
#include "autodiff/names.h"
#include "autodiff/types.h"

namespace gradpool::autodiff {
namespace {

void CheckGradientSignature(const Function& function, const Function& gradient) {
  const Types& arguments = function.parameters();
  Types takes = arguments;
  takes.insert(takes.end(), function.results().begin(), function.results().end());
  const auto fits = [](const Type& a, const Type& b) { return Compatible(a, b); };
  if (!std::ranges::equal(gradient.parameters(), takes, fits)) {
    Fail(
        "%s cannot be the gradient of %s: it takes (%s), expected (%s), which are the arguments "
        "and then a gradient for each result",
        Quote(gradient.name()), Quote(function.name()), Describe(gradient.parameters()),
        Describe(takes));
  }
  // Only floats get gradients, so what it gives for the other arguments is never read.
  const auto serves = [](const Type& given, const Type& argument) {
    return !IsFloat(argument.dtype) || Compatible(given, argument);
  };
  if (!std::ranges::equal(gradient.results(), arguments, serves)) {
    Fail("%s cannot be the gradient of %s: it gives (%s), expected (%s), one for each argument",
         Quote(gradient.name()), Quote(function.name()), Describe(gradient.results()),
         Describe(arguments));
  }
}

}  // namespace

// Shared between copies of a library, and so never changed once an editor has finished with it.
struct FunctionLibrary::Contents {
  std::map<std::string, std::shared_ptr<const FunctionBody>, std::less<>> bodies;
  std::map<std::string, std::string> gradients;
};

FunctionLibrary::Contents& LibraryEditor::MutableContents() {
  if (unshared_ == nullptr) {
    using Contents = FunctionLibrary::Contents;
    auto copy = std::make_shared<Contents>(library_.empty() ? Contents() : *library_.contents_);
    unshared_ = copy.get();
    library_.contents_ = std::move(copy);
  }
  return *unshared_;
}

void LibraryEditor::Put(const std::string& name, std::shared_ptr<const FunctionBody> body) {
  if (!library_.empty()) {
    const auto& bodies = library_.contents_->bodies;
    if (const auto it = bodies.find(name); it != bodies.end()) {
      if (it->second == body || Encode(*it->second) == Encode(*body)) return;
      Fail("a different function is already named %s", Quote(name));
    }
  }
  CheckName("function", name);
  MutableContents().bodies.emplace(name, std::move(body));
}

void LibraryEditor::Link(const std::string& function, const std::string& gradient) {
  const auto& gradients = library_.contents_->gradients;
  const auto it = gradients.find(function);
  if (it == gradients.end()) {
    MutableContents().gradients.emplace(function, gradient);
  } else if (it->second != gradient) {
    Fail("function %s already has the gradient %s, which cannot be replaced by %s", Quote(function),
         Quote(it->second), Quote(gradient));
  }
}

void LibraryEditor::CopyFrom(const FunctionLibrary& source, std::vector<std::string> names) {
  if (source.empty() || source.contents_ == library_.contents_) return;
  const auto& [bodies, gradients] = *source.contents_;
  std::set<std::string> seen;
  while (!names.empty()) {
    const auto found = bodies.find(names.back());
    names.pop_back();
    if (found == bodies.end() || !seen.insert(found->first).second) continue;
    const auto& [name, body] = *found;
    Put(name, body);
    names.insert(names.end(), body->callees.begin(), body->callees.end());
    if (const auto gradient = gradients.find(name); gradient != gradients.end()) {
      Link(name, gradient->second);
      names.push_back(gradient->second);
    }
  }
}

absl::Status FunctionLibrary::Add(const Function& function) {
  return Try([&] {
    function.body();
    FunctionLibrary changed = *this;
    LibraryEditor(changed).CopyFrom(function.library_, {function.name_});
    *this = std::move(changed);
  });
}

absl::Status FunctionLibrary::Add(const Function& function, const Function& gradient) {
  FunctionLibrary changed = *this;
  GP_RETURN_IF_ERROR(changed.Add(function));
  GP_RETURN_IF_ERROR(
      WithContext(changed.Add(gradient), "the gradient of " + Quote(function.name_)));
  GP_RETURN_IF_ERROR(Try([&] {
    LibraryEditor(changed).Link(function.name_, gradient.name_);
    // Not in Link: a stored graph may hold a pair that does not fit, and must still open.
    CheckGradientSignature(function, gradient);
  }));
  *this = std::move(changed);
  return absl::OkStatus();
}

std::optional<Function> FunctionLibrary::Find(std::string_view name) const {
  if (empty()) return std::nullopt;
  const auto it = contents_->bodies.find(name);
  if (it == contents_->bodies.end()) return std::nullopt;
  Function function = Function::Named(it->first);
  function.body_ = it->second;
  function.library_ = *this;
  return function;
}

size_t FunctionLibrary::size() const { return empty() ? 0 : contents_->bodies.size(); }

std::vector<std::string> FunctionLibrary::names() const {
  std::vector<std::string> names;
  if (empty()) return names;
  for (const auto& [name, body] : contents_->bodies) names.push_back(name);
  return names;
}

std::map<std::string, std::string> FunctionLibrary::gradients() const {
  return empty() ? std::map<std::string, std::string>() : contents_->gradients;
}

Function Function::Named(std::string name) {
  Function function;
  function.name_ = std::move(name);
  return function;
}

const FunctionBody& Function::body() const {
  if (body_ != nullptr) return *body_;
  if (name_.empty()) Fail("the function is null");
  Fail("function %s is not defined", Quote(name_));
}

const Types& Function::parameters() const { return body().parameters; }

const Types& Function::results() const { return body().results; }

Function Function::WithName(const std::string& name) const {
  body();
  const Function renamed = Define(name, body_, library_);
  const std::optional<Function> attached = gradient();
  return attached ? renamed.WithGradient(*attached) : renamed;
}

Function Function::WithGradient(const Function& gradient) const {
  FunctionLibrary library;
  OrThrow(library.Add(*this, gradient));
  return *library.Find(name_);
}

std::optional<Function> Function::gradient() const {
  if (library_.empty()) return std::nullopt;
  const auto& gradients = library_.contents_->gradients;
  const auto it = gradients.find(name_);
  return it == gradients.end() ? std::nullopt : library_.Find(it->second);
}

Function Define(const std::string& name, std::shared_ptr<const FunctionBody> body,
                const FunctionLibrary& scope) {
  FunctionLibrary library;
  LibraryEditor editor(library);
  editor.CopyFrom(scope, body->callees);
  editor.Put(name, std::move(body));
  return *library.Find(name);
}

Function Bind(const Function& function, const FunctionLibrary& library) {
  FunctionLibrary merged = library;
  // If the library gives the name to another function, it has nothing to say about this one.
  if (function.is_defined() && (library.empty() || !merged.Add(function).ok())) return function;
  return merged.Find(function.name()).value_or(function);
}

}  // namespace gradpool::autodiff
