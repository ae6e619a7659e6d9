#pragma once

#include <cstdint>
#include <string>

#include "autodiff/graph/function_body.h"

namespace gradpool::autodiff {

inline constexpr uint32_t kGraphFormatVersion = 1;

// A nameless gradpool.v1.GraphFunction. Two bodies are the same if their bytes are.
std::string Encode(const FunctionBody& body);

}  // namespace gradpool::autodiff
