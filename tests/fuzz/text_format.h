#pragma once

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <optional>
#include <string>
#include <string_view>

namespace gradpool::fuzz {

// The wire format of a `Message` that is written as text. No value if it is none.
template <typename Message>
std::optional<std::string> FromTextFormat(std::string_view text) {
  // Its method has another name from protobuf 22 on.
  struct Silent : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION < 4022000
    void AddError(int /*line*/, int /*column*/, const std::string& /*message*/) override {}
#else
    void RecordError(int /*line*/, int /*column*/, absl::string_view /*message*/) override {}
#endif
  } silent;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&silent);
  Message message;
  if (!parser.ParseFromString(std::string(text), &message)) return std::nullopt;
  return message.SerializeAsString();
}

}  // namespace gradpool::fuzz
