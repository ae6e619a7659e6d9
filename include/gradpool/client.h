// The way to a gradpool server.
//
//   auto client = gradpool::Connect();
//   auto model = client->OpenModel("net", {.variables = weights, .optimizer = gradpool::Adam{}});
//   auto now = model->Pull();
//   auto next = model->Step(GradientsAt(now->variables), now->step);
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradpool/accumulator.h"
#include "gradpool/call_options.h"
#include "gradpool/mirror.h"
#include "gradpool/model.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"
#include "gradpool/transport.h"

namespace gradpool {

namespace client {
class Connection;
}

struct ClientOptions {
  // Who this client is in quorums and messages. By default a name unique to this Connect.
  std::string worker;
  // For calls that give none. It may be infinite.
  absl::Duration timeout = absl::Minutes(10);
  // Hears of long waits, runs of stale pushes and settings that differ from the server's, on the
  // thread of the call concerned. By default they go to stderr.
  std::function<void(const std::string&)> on_warning;
  // By default $GRADPOOL_TOKEN, or the text of the file $GRADPOOL_TOKEN_FILE.
  std::string token;
  // The path of the PEM certificate that has signed the server's. With it the client uses TLS. By
  // default $GRADPOOL_CA_FILE.
  std::string ca_file;
  // Paths of this client's own certificate and key, for a server that asks for one. By default
  // $GRADPOOL_CERT_FILE and $GRADPOOL_KEY_FILE.
  std::string cert_file;
  std::string key_file;

  // If false, Connect is content with the shard that it was given, as a monitor would be.
  bool require_all_shards = true;

  // By default $GRADPOOL_TRANSPORT, or kAuto.
  std::optional<Transport> transport;
  // By default $GRADPOOL_COMPRESSION, or none.
  std::optional<Compression> compression;

  // Hears at which step OpenModel resumes a model that has been trained. By default stderr does.
  std::function<void(const std::string&)> on_notice;
};

enum class IfExists {
  kJoin,
  kError,
  kUpdate,  // Joins, and gives the model those hyperparameters that differ from its starting ones.
};

struct OpenOptions {
  IfExists if_exists = IfExists::kJoin;
  CallOptions call;
  // A model on the same server. If this call creates a model, the server gives that a copy of each
  // variable and table that has the same name and shape there, as of one step, with the
  // optimizer's state and the rows' counts and ages. Model::warm_start says what was left out.
  std::string warm_start;
};

// Of the checkpoints that have these, the newest is taken. With neither, one in which the model was
// diverging is passed over.
struct RestoreOptions {
  std::optional<int64_t> checkpoint;  // Its number.
  std::string tag;
  CallOptions call;
};

// One worker's connection. Thread-safe; copies are the same client. It closes when the last copy
// and the last handle are gone. In a forked child every call fails at once.
class Client {
 public:
  const std::string& address() const;
  const std::string& worker() const;
  // kSharedMemory if it shares memory with any shard at present, or else kNetwork if it has pipes
  // to any, and otherwise kGrpc.
  Transport transport() const;

  // These create the named thing or join it. Joining changes nothing that is stored. It fails with
  // InvalidArgument if the names, shapes, dtypes or kind of optimizer differ, and warns if
  // settings do. Other hyperparameters than a model started with are a warning while others train
  // it, and otherwise FailedPrecondition, for that is a second experiment under a used name.
  absl::StatusOr<Accumulator> OpenAccumulator(const std::string& name,
                                              const AccumulatorSpec& spec = {},
                                              const OpenOptions& options = {}) const;
  absl::StatusOr<SparseAccumulator> OpenSparseAccumulator(const std::string& name,
                                                          const AccumulatorSpec& spec = {},
                                                          const OpenOptions& options = {}) const;
  absl::StatusOr<Model> OpenModel(const std::string& name, const ModelSpec& spec,
                                  const OpenOptions& options = {}) const;

  // Joins a model that exists, as an evaluator would. NotFound if it does not.
  absl::StatusOr<Model> JoinModel(const std::string& name, const CallOptions& options = {}) const;

  // Deletes a model or an accumulator. Calls on it fail with NotFound, and for a model
  // they go on doing so if another takes its name.
  absl::Status Delete(const std::string& name, const CallOptions& options = {}) const;

  // Covers every shard. One that does not answer is reported as down, unless it is shard 0.
  absl::StatusOr<ServerInfo> Info(const CallOptions& options = {}) const;

  // Has the server write a checkpoint of all that it holds, and returns once that is durable. One
  // with a tag is never pruned. FailedPrecondition if the server has no data folder.
  absl::StatusOr<CheckpointInfo> Checkpoint(const std::string& tag = "",
                                            const CallOptions& options = {}) const;

  // Those that are kept, newest first.
  absl::StatusOr<std::vector<CheckpointInfo>> ListCheckpoints(
      const CallOptions& options = {}) const;

  // Takes a model or an accumulator back from a checkpoint, which it returns, also after Delete.
  // What it replaces is saved first. Its workers carry on, and nothing else on the server is
  // disturbed.
  absl::StatusOr<CheckpointInfo> Restore(const std::string& name,
                                         const RestoreOptions& options = {}) const;

  // Shuts the server down, with all its shards, once it has written its last checkpoint. If it
  // cannot, this fails with FailedPrecondition and the server goes on.
  absl::Status StopServer(const CallOptions& options = {}) const;
  // The same, but a server that cannot save stops too, with a warning.
  absl::Status ForceStopServer(const CallOptions& options = {}) const;

  // Gives up this worker's leases. Calls in progress fail with Cancelled, and so do later ones.
  void Close() const;

 private:
  friend absl::StatusOr<Client> Connect(const std::string&, const ClientOptions&,
                                        const CallOptions&);
  explicit Client(std::shared_ptr<client::Connection> connection);
  std::shared_ptr<client::Connection> connection_;
};

// Connects to "HOST:PORT" or "HOST". An empty address means $GRADPOOL_ADDRESS, or failing that
// 127.0.0.1:7411. Any daemon's address will do, and so will several, as in "a:7411,b:7411", of
// which one must answer. Waits for a server that is still starting, by default for 30 seconds at
// most.
absl::StatusOr<Client> Connect(const std::string& address = "", const ClientOptions& options = {},
                               const CallOptions& call = {});

}  // namespace gradpool
