// Reasoning about types whose shapes may be partly unknown.
#pragma once

#include <string>

#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

const PartialShape& ScalarShape();

bool IsFullyKnown(const PartialShape& shape);

// Whether the two could turn out to be the same.
inline bool Compatible(int64_t a, int64_t b) {
  return a == b || a == kUnknownDim || b == kUnknownDim;
}
bool Compatible(const PartialShape& a, const PartialShape& b);
// Ignores the layouts, since each stands for a dense tensor.
bool Compatible(const Type& a, const Type& b);

// What the two have in common.
PartialShape Generalize(const PartialShape& a, const PartialShape& b);

// Throws unless a tensor of that type could exist.
void CheckType(const Type& type);

Types TypesOf(ValueSpan values);

// "float32[2], absent", cut short if there are many.
std::string Describe(ValueSpan values);
std::string Describe(const Types& types);

}  // namespace gradpool::autodiff
