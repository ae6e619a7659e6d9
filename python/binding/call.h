// Running C++ calls without the GIL, and what they still need from Python: signals and warnings.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradpool/call_options.h"

namespace gradpool::python {

namespace nb = nanobind;

using Timeout = std::optional<absl::Duration>;

// Gives up the GIL for as long as it lives. Scopes nest when a signal handler makes a call.
class Unlocked {
 public:
  Unlocked();
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

  // The scope in which this thread now runs without the GIL, if any.
  static Unlocked* Current();

  // Runs signal handlers. True once one has raised, or this thread's Interrupter has fired.
  bool Interrupted();
  // Calls a Python function with the message.
  void Tell(PyObject* function, const std::string& message);
  // Runs `body` with the GIL. If it raises, this fails, and Blocking raises the same.
  absl::Status Run(absl::FunctionRef<void()> body);

 private:
  void Lock();
  void Unlock();

  PyThreadState* state_ = nullptr;
  bool raised_ = false;  // A Python exception is pending on this thread.
};

// For ClientOptions::on_warning and on_notice. Any thread.
void Warn(const std::string& message);
void Notify(const std::string& message);

// Raises the gradpool.Error that fits `status`. Requires the GIL.
[[noreturn]] void Raise(const absl::Status& status);

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  if (!result.ok()) Raise(result.status());
  return *std::move(result);
}
inline void Unwrap(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

// Runs `body(CallOptions)` without the GIL, and returns its value or raises its failure.
template <typename Body>
auto Blocking(Timeout timeout, Body body) {
  auto result = [&] {
    Unlocked unlocked;
    return body(CallOptions{timeout, [&unlocked] { return unlocked.Interrupted(); }});
  }();
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return Unwrap(std::move(result));
}

// A Python object's C++ handle. The last one to go closes a connection, which takes a round trip
// that other threads should not have to wait for.
template <typename T>
class Owned {
 public:
  explicit Owned(T value) : value_(std::move(value)) {}
  Owned(Owned&& other) noexcept : value_(std::exchange(other.value_, std::nullopt)) {}
  ~Owned() {
    if (!value_) return;
    const Unlocked unlocked;
    value_.reset();
  }

  T& operator*() { return *value_; }
  T* operator->() { return &*value_; }

 private:
  std::optional<T> value_;
};

// Blocking for a method whose last parameter is the CallOptions.
template <typename T, typename Method, typename... Arguments>
auto Call(Timeout timeout, Owned<T>& self, Method method, const Arguments&... arguments) {
  return Blocking(timeout, [&](const CallOptions& call) {
    return std::invoke(method, *self, arguments..., call);
  });
}

// Blocking for a method whose last parameter is `options`, with the CallOptions in its `call`.
template <typename Options, typename T, typename Method, typename... Arguments>
auto CallWith(Options options, Timeout timeout, Owned<T>& self, Method method,
              const Arguments&... arguments) {
  return Blocking(timeout, [&](const CallOptions& call) {
    options.call = call;
    return std::invoke(method, *self, arguments..., options);
  });
}

void BindInterrupter(nb::module_& module);

}  // namespace gradpool::python
