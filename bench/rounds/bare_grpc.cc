// The floor over gRPC: a stream and a server thread for each worker, and no copy but the last.
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/memory/buffer.h"
#include "bench/rounds/worker.h"

namespace gradpool::bench {
namespace {

constexpr size_t kChunkFloats = (3 << 20) / sizeof(float);

// Blocking sends and receives of a whole array, on either end's stream.
template <typename Stream>
class Link {
 public:
  Link(Stream& stream, grpc::CompletionQueue& queue) : stream_(stream), queue_(queue) {}

  void Await() {
    void* tag = nullptr;
    bool ok = false;
    if (!queue_.Next(&tag, &ok) || !ok) throw std::runtime_error("the floor's stream broke");
  }

  // Lends the memory, which must not change before the other end has it all.
  void Send(std::span<const float> values) {
    for (size_t first = 0; first < values.size(); first += kChunkFloats) {
      const auto chunk = values.subspan(first, std::min(kChunkFloats, values.size() - first));
      const grpc::Slice slice(chunk.data(), chunk.size_bytes(), grpc::Slice::STATIC_SLICE);
      stream_.Write(grpc::ByteBuffer(&slice, 1), this);
      Await();
    }
  }

  // Calls `use(chunk's number, its slices)` for each chunk of an array of `floats`.
  template <typename Use>
  void Receive(size_t floats, Use use) {
    for (size_t chunk = 0; chunk * kChunkFloats < floats; ++chunk) {
      grpc::ByteBuffer message;
      stream_.Read(&message, this);
      Await();
      std::vector<grpc::Slice> slices;
      if (!message.Dump(&slices).ok()) throw std::runtime_error("a message has no slices");
      use(chunk, slices);
    }
  }

 private:
  Stream& stream_;
  grpc::CompletionQueue& queue_;
};

void AddUnaligned(const uint8_t* __restrict bytes, size_t count, float* __restrict sum) {
  for (size_t i = 0; i < count; ++i) {
    float value = 0;
    std::memcpy(&value, bytes + i * sizeof value, sizeof value);
    sum[i] += value;
  }
}

// Adds straight from gRPC's memory. A float may be split between slices.
void AddSlices(const std::vector<grpc::Slice>& slices, float* sum) {
  std::vector<uint8_t> split;
  for (const grpc::Slice& slice : slices) {
    const uint8_t* at = slice.begin();
    while (!split.empty() && split.size() < sizeof(float) && at != slice.end())
      split.push_back(*at++);
    if (split.size() == sizeof(float)) {
      AddUnaligned(split.data(), 1, sum++);
      split.clear();
    }
    const size_t whole = (slice.end() - at) / sizeof(float);
    AddUnaligned(at, whole, sum);
    sum += whole;
    split.insert(split.end(), at + whole * sizeof(float), slice.end());
  }
}

struct Shared {
  explicit Shared(const Job& job)
      : weights(job.floats),
        sum(job.floats),
        chunk_locks(job.floats / kChunkFloats + 1),
        everyone(job.workers) {}

  std::vector<float> weights;
  std::vector<float> sum;
  std::vector<std::mutex> chunk_locks;
  std::barrier<> everyone;
};

void ServeWorker(const Job& job, int rank, Shared& shared, grpc::AsyncGenericService& service,
                 grpc::ServerCompletionQueue& queue) {
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream(&context);
  Link link(stream, queue);
  service.RequestCall(&context, &stream, &queue, &queue, &link);
  link.Await();
  const auto rate = static_cast<float>(job.lr / job.workers);
  while (true) {
    link.Receive(job.floats, [&](size_t chunk, const auto& slices) {
      const std::scoped_lock lock(shared.chunk_locks[chunk]);
      AddSlices(slices, &shared.sum[chunk * kChunkFloats]);
    });
    shared.everyone.arrive_and_wait();
    float* __restrict weights = shared.weights.data();
    float* __restrict sum = shared.sum.data();
    const int64_t end = job.floats * (rank + 1) / job.workers;
    for (int64_t i = job.floats * rank / job.workers; i < end; ++i) {
      weights[i] -= rate * sum[i];
      sum[i] = 0;
    }
    shared.everyone.arrive_and_wait();
    link.Send(shared.weights);
  }
}

std::shared_ptr<grpc::Channel> ChannelTo(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

class BareGrpcWorker : public Worker {
 public:
  BareGrpcWorker(const Job& job, int rank)
      : job_(job),
        gradient_(job.floats),
        weights_(job.floats),
        stub_(ChannelTo(job.address)),
        stream_(stub_.PrepareCall(&context_, "/Floor/Rounds", &queue_)),
        link_(*stream_, queue_) {
    FillGradient(rank, 0, gradient_);
    stream_->StartCall(&link_);
    link_.Await();
  }

  void Round() override {
    link_.Send(gradient_);
    link_.Receive(job_.floats, [&](size_t chunk, const std::vector<grpc::Slice>& slices) {
      auto* out = reinterpret_cast<uint8_t*>(&weights_[chunk * kChunkFloats]);
      for (const grpc::Slice& slice : slices) out = std::copy(slice.begin(), slice.end(), out);
    });
  }

  void Check(int64_t rounds) const override { CheckWeights(job_, rounds, 0, weights_); }

 private:
  const Job job_;
  std::vector<float> gradient_;
  std::vector<float> weights_;
  grpc::GenericStub stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  Link<grpc::GenericClientAsyncReaderWriter> link_;
};

}  // namespace

std::unique_ptr<Worker> MakeBareGrpcWorker(const Job& job, int rank) {
  KeepFreedHeapMemory();
  return std::make_unique<BareGrpcWorker>(job, rank);
}

void ServeBareGrpc(const Job& job) {
  KeepFreedHeapMemory();
  grpc::ServerBuilder builder;
  grpc::AsyncGenericService service;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&service);
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(job.workers);
  for (auto& queue : queues) queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  std::printf("listening on 127.0.0.1:%d\n", port);
  std::fflush(stdout);

  Shared shared(job);
  std::vector<std::jthread> threads;
  threads.reserve(job.workers);
  for (int rank = 0; rank < job.workers; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        ServeWorker(job, rank, shared, service, *queues[rank]);
      } catch (const std::runtime_error&) {
        std::_Exit(0);  // A worker has left, and the others would wait for it for ever.
      }
    });
  }
}

}  // namespace gradpool::bench
