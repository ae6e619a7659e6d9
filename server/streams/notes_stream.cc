// The Notes stream: another shard's notes.
#include <algorithm>
#include <memory>

#include "gradpool/v1/cluster.pb.h"
#include "server/network/fixed_peers.h"
#include "server/streams/stream.h"
#include "wire/frames/frame.h"

namespace gradpool::server {
namespace {

class NotesStream final : public Stream {
 public:
  using Stream::Stream;

 private:
  void Begin() override {
    if (daemon().options.shards.size() > 1) return ReadNext();
    Finish(FailedPrecondition("it is a lone server; start it with --shard and --shards"));
  }

  void ReadNext() {
    Read([this](const grpc::ByteBuffer* message) {
      if (message == nullptr) return Finish(absl::OkStatus());
      const auto request = std::make_shared<v1::NotesRequest>();
      if (const absl::Status status = wire::ParseMessage(*message, *request); !status.ok()) {
        return Finish(status);
      }
      // These may copy or free a whole model.
      const bool is_heavy = std::ranges::any_of(request->notes(), [](const v1::Note& note) {
        return note.has_create() || note.has_adopt() || note.has_chore() ||
               note.order().kind() == static_cast<int>(Order::Kind::kForget);
      });
      Run([this, request] { Deliver(*request); }, is_heavy ? SIZE_MAX : 0);
    });
  }

  void Deliver(const v1::NotesRequest& request) {
    if (!is_open()) return;
    v1::NotesResponse response;
    if (const absl::Status status = daemon().fixed_peers->Receive(request, response); !status.ok())
      return Finish(status);
    Write(wire::MakeFrame(response), [this] { ReadNext(); });
  }

  void OnClosed() override {}
};

}  // namespace

std::shared_ptr<Stream> NewNotesStream(Daemon& daemon, OpenStreams& streams) {
  return std::make_shared<NotesStream>(daemon, streams);
}

}  // namespace gradpool::server
