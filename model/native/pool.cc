// A decode step makes hundreds of calls of tens of microseconds each, so workers spin between calls, and sleep once
// calls stop coming. Each thread starts on its own run of items, which keeps its memory reads sequential, and then
// takes what the others have left. The caller never waits for a worker to arrive, so a busy core only costs its share.
#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jitney {
namespace {

constexpr int kMaxThreads = 256;
constexpr auto kSpinTime = std::chrono::milliseconds(3);

// Returns true now and then, after offering the core to whoever else wants it (XLA's own threads, for one).
bool relax(unsigned& spins) {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (++spins % 256) return false;
  std::this_thread::yield();
  return true;
}

class Pool {
 public:
  // Returns false, having done nothing, if another caller has the workers.
  bool run(int threads, int64_t items, void (*run)(const void*, int64_t), const void* context) {
    std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (!owner) return false;
    for (; workers_ < threads - 1; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    for (int t = 0; t < threads; ++t) {
      runs_[t].next.store(items * t / threads, std::memory_order_relaxed);
      runs_[t].end = items * (t + 1) / threads;
    }
    threads_ = threads, run_ = run, context_ = context;
    failed_.store(false, std::memory_order_relaxed);
    ++epoch_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    ++epoch_;
    for (unsigned spins = 0; inside_ > 0;) relax(spins);
    if (failed_) throw std::bad_alloc();
    return true;
  }

 private:
  void work(int self) {
    for (int t = 0; t < threads_; ++t) {
      Run& run = runs_[(self + t) % threads_];
      // Looking first spares the cores from passing a finished run's counter around.
      if (t && run.next.load(std::memory_order_relaxed) >= run.end) continue;
      for (int64_t item; (item = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
        try {
          run_(context_, item);
        } catch (const std::bad_alloc&) {
          failed_ = true;
        }
      }
    }
  }

  void serve(int self) {
    FlushDenormals flush;
    for (uint64_t served = 0;;) {
      served = next_job(served);
      ++inside_;
      if (epoch_ == served && self < threads_) work(self);
      --inside_;
    }
  }

  uint64_t next_job(uint64_t served) {
    uint64_t epoch;
    auto open = [&] { return (epoch = epoch_) % 2 == 1 && epoch != served; };
    auto since = std::chrono::steady_clock::now();
    for (unsigned spins = 0; !open();) {
      if (!relax(spins) || std::chrono::steady_clock::now() - since < kSpinTime) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      if (!open()) wake_.wait(lock);
      --sleepers_;
      since = std::chrono::steady_clock::now();
    }
    return epoch;
  }

  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Run runs_[kMaxThreads];
  alignas(64) std::atomic<uint64_t> epoch_{0};  // odd while a job is open
  int threads_ = 0;
  void (*run_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int> inside_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> failed_{false};
  int workers_ = 0;
  std::mutex owner_, sleep_;
  std::condition_variable wake_;
};

}  // namespace

void run_items(int threads, int64_t items, void (*run)(const void*, int64_t), const void* context) {
  static Pool* pool = new Pool;  // never destroyed: workers outlive static destructors
  if (threads > 1 && items > 1 && pool->run(std::min(threads, kMaxThreads), items, run, context)) return;
  for (int64_t item = 0; item < items; ++item) run(context, item);
}

void* scratch(Scratch kind, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[2];
  auto& buffer = buffers[static_cast<int>(kind)];
  if (buffer.size() * sizeof(Line) < bytes) buffer.assign(bytes / sizeof(Line) * 5 / 4 + 1, Line{});
  return buffer.data();
}

#if defined(__x86_64__)
FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
FlushDenormals::FlushDenormals() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
}
FlushDenormals::~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
#endif

}  // namespace jitney
