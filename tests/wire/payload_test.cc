// Tensors into a payload and out again.
#include "wire/frames/payload.h"

#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "base/memory/buffer.h"
#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

using enum absl::StatusCode;

Tensor Counting(DType dtype, const Shape& shape) {
  std::vector<double> values(NumElements(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i % 251);
  return Tensor::Of(shape, values).Cast(dtype);
}

std::shared_ptr<std::byte> InChunks(const wire::PayloadWriter& writer, uint64_t chunk) {
  auto bytes = AllocateBuffer(writer.size());
  void* out = bytes.get();
  for (uint64_t at = 0; at < writer.size(); at += chunk) {
    const auto slices = writer.Slices(at, std::min(writer.size(), at + chunk)).value();
    for (const grpc::Slice& slice : slices) out = mempcpy(out, slice.begin(), slice.size());
  }
  return bytes;
}

class ListTest : public testing::Test {
 protected:
  ListTest() {
    for (const auto& [name, tensor] : tensors_) writer_.Put(name, tensor, list_, DType::kBFloat16);
  }

  void ExpectAll(const NamedTensors& read) const {
    ASSERT_EQ(read.size(), tensors_.size());
    for (const auto& [name, tensor] : tensors_) {
      const bool is_rounded = tensor.dtype() == DType::kFloat32;
      EXPECT_EQ(read.at(name).dtype(), is_rounded ? DType::kBFloat16 : tensor.dtype()) << name;
      EXPECT_EQ(read.at(name).shape(), tensor.shape()) << name;
      EXPECT_EQ(read.at(name).ToDoubles(), tensor.ToDoubles()) << name;
    }
  }

  absl::Status ReadAfter(const std::function<void(v1::TensorList&)>& edit) const {
    v1::TensorList list = list_;
    edit(list);
    return wire::PayloadReader(nullptr, writer_.size()).Get<NamedTensors>(list).status();
  }

  const NamedTensors tensors_ = {
      {"a", Counting(DType::kBool, {3})},       {"b", Counting(DType::kFloat32, {101, 333})},
      {"c", Counting(DType::kFloat64, {9000})}, {"empty", Counting(DType::kInt32, {4, 0})},
      {"scalar", Tensor::Scalar(7.F)},          {"z", Counting(DType::kInt64, {5000})}};
  wire::PayloadWriter writer_;
  v1::TensorList list_;
};

TEST_F(ListTest, ComesBackTheSameInChunksOfAnySize) {
  for (const uint64_t chunk : {2, 56, 4096, 20'000, 1 << 20}) {
    wire::PayloadReader reader(InChunks(writer_, chunk), writer_.size());
    ExpectAll(Must(reader.Get<NamedTensors>(list_)));
  }
}

TEST_F(ListTest, OnlyFloatsThatLieWholeInOneExtentAreBorrowed) {
  const auto bytes = AllocateBuffer(writer_.size());
  ASSERT_TRUE(writer_.CopyTo(0, writer_.size(), bytes.get(), InlineExecutor()));
  const uint64_t cut = list_.payload_offsets(1) + 1001;
  wire::PayloadReader reader(std::make_shared<const wire::LentPayload>(wire::LentPayload{
      {{cut, bytes.get()}, {cut, nullptr}, {writer_.size(), bytes.get() + cut}}}));

  const NamedTensors read = Must(reader.Get<NamedTensors>(list_));

  ExpectAll(read);
  EXPECT_EQ(read.at("c").data(), bytes.get() + list_.payload_offsets(2));
  EXPECT_FALSE(read.at("c").IsExclusive());
  for (const char* copied : {"a", "b", "z"}) EXPECT_TRUE(read.at(copied).IsExclusive()) << copied;
}

TEST_F(ListTest, AMalformedOneIsRefused) {
  using List = v1::TensorList;
  const std::pair<std::function<void(List&)>, std::string> cases[] = {
      {[](List& list) { list.add_dims(1); }, "columns"},
      {[](List& list) { list.set_ranks(0, UINT32_MAX); }, "columns"},
      {[](List& list) { list.set_name_sizes(0, 100); }, "columns"},
      {[](List& list) { list.mutable_dtypes()->RemoveLast(); }, "columns"},
      {[](List& list) { list.set_dtypes(1, v1::DATA_TYPE_UNSPECIFIED); }, "\"b\": dtype"},
      {[](List& list) { list.set_dims(0, -1); }, "negative"},
      {[](List& list) { list.set_dims(1, 1 << 20); }, "the payload has only"},
      {[](List& list) { list.set_payload_offsets(1, 2); }, "overlaps"},
      {[](List& list) { list.set_payload_offsets(1, 65); }, "multiple"},
      {[](List& list) { (*list.mutable_names())[1] = 'a'; }, "\"a\": it is named twice"}};
  Must(ReadAfter([](List&) {}));
  for (const auto& [edit, words] : cases)
    EXPECT_TRUE(Fails(ReadAfter(edit), kInvalidArgument, {words}));
}

TEST_F(ListTest, NoOtherTensorMayLieWithinIt) {
  wire::PayloadReader reader(nullptr, writer_.size());
  v1::Tensor other;
  wire::EncodeOutline(Floats({1}), other);
  other.set_payload_offset(list_.payload_offsets(2));
  Must(reader.Get(other));
  EXPECT_TRUE(Fails(reader.Get<NamedTensors>(list_), kInvalidArgument, {"overlaps"}));
}

TEST(LoanTest, ACopyStopsOnceTheLoanIsTakenBack) {
  const Tensor tensor = Tensor::Zeros(DType::kFloat32, {2 << 20});
  int grips = 2;
  wire::PayloadWriter writer;
  writer.Borrow([&] { return Grip{grips-- > 0 ? std::make_shared<int>() : nullptr}; });
  v1::Tensor message;
  writer.Put(tensor, message);
  const auto out = AllocateBuffer(writer.size());

  EXPECT_FALSE(writer.CopyTo(0, writer.size(), out.get(), InlineExecutor()));
  grips = 4;
  EXPECT_TRUE(writer.CopyTo(0, writer.size(), out.get(), InlineExecutor()));
}

}  // namespace
}  // namespace gradpool::test
