#include <utility>

#include "base/memory/buffer.h"
#include "base/status.h"
#include "base/text/text.h"
#include "client/connection.h"
#include "client/shared_tensors.h"
#include "gradpool/model.h"
#include "wire/network/channel.h"

namespace gradpool {

absl::StatusOr<NamedTensors> Model::GradientBuffers(
    const std::optional<std::vector<std::string>>& names) const {
  GP_RETURN_IF_ERROR(wire::CheckNotForked());
  NamedTensors buffers;
  for (const auto& [variable, outline] : spec().variables) {
    if (!names && !spec().buffers.contains(variable)) buffers.emplace(variable, outline);
  }
  for (const std::string& variable : names.value_or(std::vector<std::string>())) {
    const auto outline = spec().variables.find(variable);
    if (outline == spec().variables.end()) {
      return InvalidArgument("model %s: there is no variable %s; the variables are %s",
                             Quote(name()), Quote(variable), QuoteKeys(spec().variables));
    }
    buffers.insert(*outline);
  }

  // They lie as in the payload of a push of them all, which is then one extent.
  uint64_t size = 0;
  const auto place = [&size](const Tensor& outline) {
    const uint64_t offset = wire::NextOffset(size, outline.byte_size());
    size = offset + outline.byte_size();
    return offset;
  };
  for (const auto& [variable, outline] : buffers) place(outline);
  const bool is_shared = handle_->connection->transport() == Transport::kSharedMemory;
  // With room for the padding after the last.
  const auto shared =
      is_shared && size > 0 ? client::SharedBuffer::Create(size + kBufferAlignment) : nullptr;
  size = 0;
  for (auto& [variable, tensor] : buffers) {
    tensor = shared ? Tensor::Adopt(tensor.dtype(), tensor.shape(), shared->data() + place(tensor),
                                    shared)
                    : Tensor::Zeros(tensor.dtype(), tensor.shape());
  }
  return buffers;
}

}  // namespace gradpool
