#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "gradpool/v1/service.pb.h"
#include "tests/fuzz/decoded.h"
#include "tests/fuzz/targets.h"
#include "tests/fuzz/text_format.h"
#include "wire/frames/frame.h"

namespace gradpool::fuzz {
namespace {

constexpr uint64_t kMostPayload = 1 << 16;

// Some of the slices are empty, and some so small that they hold their bytes inside themselves.
grpc::ByteBuffer CutAnywhere(std::string_view bytes, std::minstd_rand& random) {
  std::vector<grpc::Slice> slices;
  const size_t longest = size_t{2} << random() % 8;
  do {
    const std::string_view slice = bytes.substr(0, random() % longest);
    slices.emplace_back(slice.data(), slice.size());
    bytes.remove_prefix(slice.size());
  } while (!bytes.empty());
  return {slices.data(), slices.size()};
}

// Equal for equal messages, even those with a NaN.
std::string Canonical(const google::protobuf::Message& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream coded(&stream);
    coded.SetSerializationDeterministic(true);
    GP_CHECK(message.SerializeToCodedStream(&coded));
  }
  return bytes;
}

// What no encoder of proto3 writes, and parsers may differ on: a group, or a tag or a length in
// five bytes or more.
bool MayBeIrregular(std::string_view bytes, const google::protobuf::Message& parsed) {
  const auto& unknown = parsed.GetReflection()->GetUnknownFields(parsed);
  for (int i = 0; i < unknown.field_count(); ++i) {
    if (unknown.field(i).type() == google::protobuf::UnknownField::TYPE_GROUP) return true;
  }
  const auto goes_on = [](unsigned char byte, int /*unused*/) { return byte >= 0x80; };
  return std::search_n(bytes.begin(), bytes.end(), 4, 0, goes_on) != bytes.end();
}

// Aborts unless protobuf's own parser makes the same of the frame.
template <typename Frame>
absl::StatusOr<wire::Chunk> ParseFrame(const std::string& text, std::minstd_rand& random,
                                       Frame& header) {
  const std::optional<std::string> encoded = FromTextFormat<Frame>(text);
  const std::string& bytes = encoded ? *encoded : text;
  absl::StatusOr<wire::Chunk> chunk = wire::Chunk::Parse(CutAnywhere(bytes, random), header);

  Frame expected;
  const bool is_valid = expected.ParseFromString(bytes);
  bool agree = chunk.ok() == is_valid;
  if (agree && is_valid) {
    Frame whole = header;
    whole.mutable_payload()->resize(chunk->size());
    chunk->CopyTo(reinterpret_cast<std::byte*>(whole.mutable_payload()->data()));
    agree = Canonical(whole) == Canonical(expected);
  }
  GP_CHECK(agree || (!encoded && MayBeIrregular(bytes, expected)));
  return chunk;
}

// The same bytes in extents of their own, as a client may lend them.
std::shared_ptr<const wire::LentPayload> Lend(const std::byte* data, uint64_t size,
                                              std::minstd_rand& random) {
  wire::LentPayload lent;
  while (lent.size() < size) {
    const uint64_t begin = lent.size();
    const uint64_t end = std::min<uint64_t>(size, begin + random() % (size + 1));
    const auto copy = std::make_shared<std::vector<std::byte>>(data + begin, data + end);
    lent.extents.push_back({end, copy->data(), copy});
  }
  return std::make_shared<const wire::LentPayload>(std::move(lent));
}

template <typename Frame>
absl::Status ReadCall(const std::vector<std::string>& frames, std::minstd_rand& random) {
  Frame header;
  GP_ASSIGN_OR_RETURN(const wire::Chunk first, ParseFrame(frames.front(), random, header));
  const uint64_t size = header.payload_size();
  const absl::Status preview = DecodeAll(header, wire::PayloadReader(nullptr, size)).status();
  if (size > kMostPayload) return absl::ResourceExhaustedError("no room");

  GP_ASSIGN_OR_RETURN(auto buffer, wire::PayloadBuffer::Allocate(size));
  GP_RETURN_IF_ERROR(buffer.Append(first));
  for (size_t i = 1; i < frames.size(); ++i) {
    Frame next;
    GP_ASSIGN_OR_RETURN(const wire::Chunk chunk, ParseFrame(frames[i], random, next));
    GP_RETURN_IF_ERROR(buffer.Append(chunk));
  }
  // Zeros make up what is missing, or a mutation of the size would have to change the bytes too.
  const uint64_t filled = buffer.filled();
  const std::shared_ptr<std::byte> data = buffer.Release();
  std::fill(data.get() + filled, data.get() + size, std::byte{0});

  const auto own = DecodeAll(header, wire::PayloadReader(data, size));
  const auto lent = DecodeAll(header, wire::PayloadReader(Lend(data.get(), size, random)));
  GP_CHECK(own.ok() == lent.ok() && own.value_or("") == lent.value_or(""));
  GP_CHECK(preview.ok() || !own.ok());
  return own.status();
}

}  // namespace

bool ReadChunks(std::string_view input) {
  const std::vector<std::string> frames = absl::StrSplit(std::string(input), "\n--\n");
  // So that a fault can be repeated, and each input is cut in other places.
  std::minstd_rand random(std::hash<std::string_view>()(input));
  if (FromTextFormat<v1::ExchangeRequest>(frames.front())) {
    return ReadCall<v1::ExchangeRequest>(frames, random).ok();
  }
  if (FromTextFormat<v1::ExchangeResponse>(frames.front())) {
    return ReadCall<v1::ExchangeResponse>(frames, random).ok();
  }
  const bool is_response = ReadCall<v1::ExchangeResponse>(frames, random).ok();
  return ReadCall<v1::ExchangeRequest>(frames, random).ok() || is_response;
}

}  // namespace gradpool::fuzz
