#pragma once

#include <string>

#include "gradpool/autodiff/layers.h"

namespace gradpool::autodiff {

// Runs some of a layer, so that its errors say which it is.
template <typename Body>
auto InLayer(const std::string& name, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    FailInLayer(name, error);
  }
}

}  // namespace gradpool::autodiff
