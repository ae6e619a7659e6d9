// What an op, a node, an attribute or a function may be called.
#pragma once

#include <algorithm>
#include <string_view>

#include "autodiff/fail.h"
#include "base/text/text.h"

namespace gradpool::autodiff {

// Throws unless `name` can be stored in a graph. The colon is taken: "node:1" names an output.
inline void CheckName(const char* kind, std::string_view name) {
  if (name.empty() || !IsUtf8(name) ||
      std::ranges::any_of(name, [](unsigned char c) { return c == ':' || c < ' '; })) {
    Fail("the %s name %s must be UTF-8, not empty, and free of ':' and control characters", kind,
         Quote(name));
  }
}

}  // namespace gradpool::autodiff
