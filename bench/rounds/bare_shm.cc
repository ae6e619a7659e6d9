// The floor on one host. Each worker copies its gradient into memory that all share, the server's
// threads update the weights there in one pass, and each worker copies the weights out.
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <thread>
#include <vector>

#include "bench/rounds/worker.h"

namespace gradpool::bench {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kBlockFloats = 2048;         // A block's sum stays in the first-level cache.
constexpr int64_t kFloatsPerThread = 1 << 15;  // Fewer are not worth waking another for.

void Require(bool ok, const char* what) {
  if (!ok) throw std::system_error(errno, std::generic_category(), what);
}

// A barrier, the weights, and a gradient for each worker.
class Segment {
 public:
  // Gives the file its size.
  Segment(const Job& job, int file)
      : stride_((job.floats * 4 + kPage - 1) / kPage * kPage),
        size_(kPage + (job.workers + 1) * stride_) {
    Require(file >= 0 && ftruncate(file, size_) == 0, "making shared memory");
    start_ = static_cast<char*>(mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    Require(start_ != MAP_FAILED, "mapping shared memory");
  }
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() { munmap(start_, size_); }

  pthread_barrier_t* barrier() const { return reinterpret_cast<pthread_barrier_t*>(start_); }
  float* weights() const { return reinterpret_cast<float*>(start_ + kPage); }
  float* gradient(int rank) const {
    return reinterpret_cast<float*>(start_ + kPage + (rank + 1) * stride_);
  }

  // Workers and the server's threads all meet before an update, and again after it.
  void Meet() const { pthread_barrier_wait(barrier()); }

 private:
  const int64_t stride_;
  const int64_t size_;
  char* start_ = nullptr;
};

void Update(const Job& job, const Segment& segment, int64_t begin, int64_t end) {
  const auto rate = static_cast<float>(job.lr / job.workers);
  std::array<float, kBlockFloats> sum;
  for (int64_t first = begin; first < end; first += kBlockFloats) {
    const int64_t count = std::min(kBlockFloats, end - first);
    std::copy_n(segment.gradient(0) + first, count, sum.begin());
    for (int rank = 1; rank < job.workers; ++rank) {
      const float* gradient = segment.gradient(rank) + first;
      for (int64_t i = 0; i < count; ++i) sum[i] += gradient[i];
    }
    float* weights = segment.weights() + first;
    for (int64_t i = 0; i < count; ++i) weights[i] -= rate * sum[i];
  }
}

class BareShmWorker : public Worker {
 public:
  BareShmWorker(const Job& job, int rank, int file)
      : job_(job), rank_(rank), segment_(job, file), gradient_(job.floats), weights_(job.floats) {
    FillGradient(rank, 0, gradient_);
  }

  void Round() override {
    std::ranges::copy(gradient_, segment_.gradient(rank_));
    segment_.Meet();
    segment_.Meet();
    std::copy_n(segment_.weights(), weights_.size(), weights_.begin());
  }

  void Check(int64_t rounds) const override { CheckWeights(job_, rounds, 0, weights_); }

 private:
  const Job job_;
  const int rank_;
  const Segment segment_;
  std::vector<float> gradient_;
  std::vector<float> weights_;
};

}  // namespace

std::unique_ptr<Worker> MakeBareShmWorker(const Job& job, int rank) {
  const int file = open(job.address.c_str(), O_RDWR | O_CLOEXEC);
  auto worker = std::make_unique<BareShmWorker>(job, rank, file);
  close(file);
  return worker;
}

void ServeBareShm(const Job& job) {
  const int file = memfd_create("bare-shm", MFD_CLOEXEC);
  const Segment segment(job, file);
  const int64_t shares = std::clamp<int64_t>(job.floats / kFloatsPerThread, 1,
                                             std::max(1U, std::thread::hardware_concurrency()));
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(segment.barrier(), &between_processes, job.workers + shares);
  std::printf("listening on /proc/%d/fd/%d\n", getpid(), file);
  std::fflush(stdout);

  std::vector<std::jthread> threads;
  threads.reserve(shares);
  for (int64_t share = 0; share < shares; ++share) {
    threads.emplace_back([&, share] {
      while (true) {
        segment.Meet();
        Update(job, segment, job.floats * share / shares, job.floats * (share + 1) / shares);
        segment.Meet();
      }
    });
  }
}

}  // namespace gradpool::bench
