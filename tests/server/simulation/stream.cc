#include "tests/server/simulation/stream.h"

#include <utility>

#include "base/memory/buffer.h"
#include "wire/messages/any_request.h"

namespace gradpool::simulation {

std::shared_ptr<Stream> Stream::Open(server::Daemon& daemon, const CallId& id,
                                     v1::AnyRequest request, const wire::PayloadWriter& payload,
                                     bool eagerly) {
  v1::Call& header = *wire::CallOf(request);
  header.set_lane(id.lane);
  header.set_sequence(id.sequence);
  header.set_attempt(id.attempt);
  header.set_shard(daemon.shard.index);
  header.set_shards(daemon.shard.count);
  const std::shared_ptr<std::byte> bytes = AllocateBuffer(payload.size() + 1);
  payload.CopyTo(0, payload.size(), bytes.get(), InlineExecutor());

  auto stream =
      std::make_shared<Stream>(daemon.runtime.executor, bytes, eagerly || payload.size() == 0);
  stream->call_ = std::make_shared<server::Call>(
      daemon, stream,
      server::Call::Arrival{.request = std::move(request),
                            .payload_size = payload.size(),
                            .reply_mode = wire::PayloadWriter::Mode::kInline});
  stream->Post([call = stream->call_, is_eager = stream->is_eager_] { call->Start(is_eager); }, 0);
  return stream;
}

void Stream::ReceivePayload() {
  has_room_ = true;
  if (is_eager_) SendPayload();
}

void Stream::SendPayload() {
  if (!has_room_ || is_whole() || call_ == nullptr) return;
  Post(
      [call = call_, payload = std::exchange(payload_, nullptr)]() mutable {
        call->Received({std::move(payload), call->tensor_bytes()});
      },
      0);
}

void Stream::Send(Answer reply) {
  // Its tensors are in the message, so it is as good as sent.
  if (reply.ok())
    reply = std::make_shared<server::Reply>(std::move((*reply)->message), wire::PayloadWriter());
  answer_ = std::move(reply);
  call_ = nullptr;
}

void Stream::Cut() {
  is_cut_ = true;
  if (call_) Post([call = std::exchange(call_, nullptr)] { call->Abandon(); }, 0);
}

}  // namespace gradpool::simulation
