// One gRPC stream at the server, and the set of all of them.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <map>
#include <memory>

#include "base/threads/mutex.h"
#include "base/threads/strand.h"
#include "server/daemon.h"
#include "server/network/auth.h"

namespace google::protobuf {
class FieldDescriptor;
}

namespace gradpool::server {

// What a completion queue's tags are. Each is made with new, and run and deleted once.
using Completion = std::function<void(bool ok)>;

class Stream;

// Thread-safe.
class OpenStreams {
 public:
  explicit OpenStreams(Gate& gate) : gate_(gate) {}

  // Cancels the stream that had this lane before, which frees what its unfinished call holds.
  void TakeOverLane(uint64_t lane, Stream& stream);

  // Tells every stream, and every later one, that the server is shutting down.
  void ShutDown();
  void WaitUntilNone();

 private:
  friend class Stream;

  Gate& gate_;
  Mutex mu_;
  CondVar none_;
  // With a null value until the stream has a client.
  std::map<const Stream*, std::weak_ptr<Stream>> all_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, Stream*> lanes_ ABSL_GUARDED_BY(mu_);
  bool shutting_down_ ABSL_GUARDED_BY(mu_) = false;
};

// Everything that happens to a stream runs as a task on its strand, so subclasses need no locks.
// A stream lives for as long as its stream is open or one of its operations is under way.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  using Rpc = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  Stream(Daemon& daemon, OpenStreams& streams);
  virtual ~Stream();

  // Has `request` ask gRPC for a client. When one comes, calls `accepted` and begins.
  void Listen(absl::FunctionRef<void(grpc::ServerContext*, Rpc*, Completion*)> request,
              std::function<void()> accepted);

 protected:
  // A client with less is refused before Begin, so nothing that it sends is read.
  virtual Access needed_access() const { return Access::kFull; }
  virtual void Begin() = 0;
  // The stream was finished or cancelled, or its connection broke.
  virtual void OnClosed() = 0;
  virtual void OnShutdown() { Finish(ShuttingDown()); }

  // One at a time. The message is null if no more will come.
  void Read(std::function<void(const grpc::ByteBuffer*)> done);
  // One at a time. A client that does not take the message within the stall timeout is cut off, and
  // then `done` does not run.
  void Write(const grpc::ByteBuffer& message, std::function<void()> done);
  // Ends the stream, after the write that is under way. Later writes and finishes are ignored.
  void Finish(const absl::Status& status);

  // Any thread.
  void Run(std::function<void()> task, size_t bytes = 0);
  // What an Alarm should call, to have `task` run if the stream still lives.
  std::function<void()> IfAlive(std::function<void()> task);

  Access access() const { return access_; }
  Daemon& daemon() const { return daemon_; }
  OpenStreams& streams() const { return streams_; }
  absl::Time Now() const { return daemon_.runtime.clock.Now(); }
  absl::Duration TimeLeft() const;
  bool is_writing() const { return writing_; }
  bool is_open() const { return !closed_ && !final_status_; }

 private:
  friend class OpenStreams;

  Completion* OnStrand(Completion then);
  void Accepted();
  void SendFinalStatus();
  void CheckOnWrite();

  Daemon& daemon_;
  OpenStreams& streams_;
  const std::shared_ptr<Strand> strand_;
  grpc::ServerContext context_;
  Rpc rpc_{&context_};
  grpc::ByteBuffer incoming_;
  uint64_t lane_ = 0;  // Guarded by the mutex of `streams_`.
  Access access_ = Access::kNone;
  bool writing_ = false;
  absl::Time write_began_;
  Alarm write_alarm_;
  std::optional<absl::Status> final_status_;
  bool closed_ = false;
};

std::shared_ptr<Stream> NewExchangeStream(Daemon& daemon, OpenStreams& streams);
std::shared_ptr<Stream> NewPresenceStream(Daemon& daemon, OpenStreams& streams);
std::shared_ptr<Stream> NewNotesStream(Daemon& daemon, OpenStreams& streams);
std::shared_ptr<Stream> NewLettersStream(Daemon& daemon, OpenStreams& streams);
std::shared_ptr<Stream> NewReflectionStream(Daemon& daemon, OpenStreams& streams);
// For Check, or if `watches` for Watch.
std::shared_ptr<Stream> NewHealthStream(Daemon& daemon, OpenStreams& streams, bool watches);
// `method` is the field of AnyRequest that its request belongs in.
std::shared_ptr<Stream> NewUnaryStream(Daemon& daemon, OpenStreams& streams,
                                       const google::protobuf::FieldDescriptor& method);

}  // namespace gradpool::server
