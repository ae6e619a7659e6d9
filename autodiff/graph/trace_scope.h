#pragma once

#include <utility>

#include "gradpool/autodiff/context.h"

namespace gradpool::autodiff {

// Marks this thread as running a user's callback for a trace. An op on constants has no other way
// to find that trace, and a random one must, or the trace would keep a single draw.
class TraceScope {
 public:
  explicit TraceScope(Context& trace) : outer_(std::exchange(Innermost(), &trace)) {}
  ~TraceScope() { Innermost() = outer_; }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;

  // Null outside every scope.
  static Context* Current() { return Innermost(); }

 private:
  static Context*& Innermost() {
    thread_local Context* trace = nullptr;
    return trace;
  }

  Context* const outer_;
};

}  // namespace gradpool::autodiff
