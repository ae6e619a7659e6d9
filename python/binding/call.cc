#include "python/binding/call.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <memory>

#include "python/binding/arrays.h"

namespace gradpool::python {
namespace {

// Lets one thread end the calls of another.
struct Interrupter {
  std::shared_ptr<std::atomic<bool>> fired = std::make_shared<std::atomic<bool>>(false);
};

thread_local Unlocked* current_scope = nullptr;
thread_local std::shared_ptr<std::atomic<bool>> interruption;

// Set once, at import.
unsigned long main_thread = 0;
PyObject* warn_function = nullptr;
PyObject* notify_function = nullptr;
PyObject* error_function = nullptr;

// While the interpreter exits, CPython ends a daemon thread that asks for the GIL by unwinding its
// stack, which would abort the process at the first noexcept frame. The thread sleeps instead.
template <typename Body>
void SleepIfUnwound(Body body) {
  try {
    body();
  } catch (...) {
    for (;;) pause();
  }
}

void Tell(PyObject* function, const std::string& message) {
  if (current_scope != nullptr) return current_scope->Tell(function, message);
  std::fprintf(stderr, "gradpool: %s\n", message.c_str());
}

}  // namespace

Unlocked::Unlocked() { Unlock(); }

Unlocked::~Unlocked() {
  Lock();
  ReleaseReturnedArrays();
}

Unlocked* Unlocked::Current() { return current_scope; }

void Unlocked::Lock() {
  current_scope = nullptr;
  SleepIfUnwound([&] { PyEval_RestoreThread(state_); });
}

void Unlocked::Unlock() {
  state_ = PyEval_SaveThread();
  current_scope = this;
}

bool Unlocked::Interrupted() {
  if (raised_ || (interruption != nullptr && *interruption)) return true;
  if (PyThread_get_thread_ident() != main_thread) return false;
  Lock();
  raised_ = PyErr_CheckSignals() != 0;
  Unlock();
  return raised_;
}

void Unlocked::Tell(PyObject* function, const std::string& message) {
  if (raised_) return;
  Lock();
  SleepIfUnwound([&] {
    PyObject* result = PyObject_CallFunction(function, "s", message.c_str());
    raised_ = result == nullptr;  // A filter made the warning an error.
    Py_XDECREF(result);
  });
  Unlock();
}

absl::Status Unlocked::Run(absl::FunctionRef<void()> body) {
  if (!raised_) {
    Lock();
    SleepIfUnwound([&] {
      try {
        body();
      } catch (nb::python_error& error) {
        error.restore();
      } catch (const std::exception& error) {
        PyErr_SetString(PyExc_TypeError, error.what());
      }
    });
    raised_ = PyErr_Occurred() != nullptr;
    Unlock();
  }
  return raised_ ? absl::CancelledError("Python has raised") : absl::OkStatus();
}

void Warn(const std::string& message) { Tell(warn_function, message); }
void Notify(const std::string& message) { Tell(notify_function, message); }

void Raise(const absl::Status& status) {
  const std::string code = absl::StatusCodeToString(status.code());
  const auto size = static_cast<Py_ssize_t>(status.message().size());
  // Python code may give up the GIL, and ask for it again.
  SleepIfUnwound([&] {
    PyObject* message = PyUnicode_DecodeUTF8(status.message().data(), size, "replace");
    PyObject* error = PyObject_CallFunction(error_function, "sN", code.c_str(), message);
    if (error != nullptr) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
    Py_XDECREF(error);
  });
  throw nb::python_error();
}

void BindInterrupter(nb::module_& module) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  const nb::module_ errors = nb::module_::import_("gradpool._errors");
  warn_function = nb::getattr(errors, "warn").release().ptr();
  notify_function = nb::getattr(errors, "notify").release().ptr();
  error_function = nb::getattr(errors, "error_for").release().ptr();

  nb::class_<Interrupter>(module, "Interrupter")
      .def(nb::init<>())
      .def("govern_this_thread", [](const Interrupter& self) { interruption = self.fired; })
      .def("fire", [](const Interrupter& self) { *self.fired = true; });
}

}  // namespace gradpool::python
