#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "absl/status/statusor.h"
#include "wire/frames/payload.h"

namespace gradpool::fuzz {

// Decodes whatever `frame` has, at any depth, that wire/ has a function for. Returns the forms and
// the bytes of its tensors, or the first refusal.
absl::StatusOr<std::string> DecodeAll(const google::protobuf::Message& frame,
                                      wire::PayloadReader payload);

}  // namespace gradpool::fuzz
