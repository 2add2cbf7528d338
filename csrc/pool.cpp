#include "pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <thread>

#include "kernels.h"

namespace forerun {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto SPIN = std::chrono::microseconds(30);       // bridges the gap between two jobs of a pass
constexpr auto STAY_AWAKE = std::chrono::milliseconds(2);  // bridges the Python between two passes
constexpr long MOST_PREFETCHED = 192 << 10;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Prefetches, then spins, then yields. False if `patience` ran out first.
template <class Ready> bool await(Ready ready, Upcoming share, Clock::duration patience) {
  for (long fetched = 0; fetched < std::min(share.bytes, MOST_PREFETCHED);) {
    if (ready()) return true;
    for (int i = 0; i < 8; i++, fetched += CACHE_LINE) __builtin_prefetch(share.data + fetched, 0, 2);
  }
  for (auto start = Clock::now();;) {
    for (int i = 0; i < 32; i++) {
      if (ready()) return true;
      relax();
    }
    auto waited = Clock::now() - start;
    if (waited > patience) return false;
    if (waited > SPIN) std::this_thread::yield();
  }
}

}  // namespace

void Pool::run(long items, const Job& job) {
  if (items <= 1 || threads() == 1) {
    for (long item = 0; item < items; item++) job.call(job.body, item, 0);
    return;
  }
  if (!started_) start_threads();
  job_ = job;
  unfinished_.store(items, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); thread++) {
    uint64_t begin = items * thread / threads(), end = items * (thread + 1) / threads();
    shares_[thread].range.store(begin | end << 32, std::memory_order_release);
  }
  generation_++;
  if (sleepers_ > 0) {
    std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  Upcoming share = work(0);
  auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  await(finished, share, Clock::duration::max());
}

void Pool::start_threads() {
  started_ = true;
  try {
    for (int thread = 1; thread < threads(); thread++) std::thread(&Pool::serve, this, thread).detach();
  } catch (const std::system_error&) {
    // The threads that did start take the shares of those that did not.
  }
}

Pool::Range Pool::claim(int owner, bool from_front) {
  std::atomic<uint64_t>& range = shares_[owner].range;
  for (uint64_t seen = range.load(std::memory_order_relaxed);;) {
    uint32_t begin = uint32_t(seen), end = uint32_t(seen >> 32);
    if (begin >= end) return {0, 0};
    uint32_t cut = from_front ? begin + std::max(1u, (end - begin) / 8) : end - std::max(1u, (end - begin) / threads());
    uint64_t left = from_front ? cut | uint64_t(end) << 32 : begin | uint64_t(cut) << 32;
    if (range.compare_exchange_weak(seen, left, std::memory_order_acquire, std::memory_order_relaxed))
      return from_front ? Range{begin, cut} : Range{cut, end};
  }
}

// Returns this thread's share of what is upcoming.
Upcoming Pool::work(int thread) {
  long done = 0;
  for (int offset = 0; offset < threads(); offset++) {
    int owner = (thread + offset) % threads();
    for (Range range; (range = claim(owner, offset == 0)).end;)
      for (long item = range.begin; item < range.end; item++, done++) job_.call(job_.body, item, thread);
  }
  if (!done) return {};
  Upcoming all = job_.upcoming;
  unfinished_.fetch_sub(done, std::memory_order_release);
  return {all.data + all.bytes * thread / threads(), all.bytes / threads()};
}

void Pool::serve(int thread) {
  for (;;) {
    uint64_t served = generation_;
    Upcoming share = work(thread);
    auto posted = [&] { return generation_ != served; };
    if (await(posted, share, STAY_AWAKE)) continue;
    std::unique_lock lock(sleep_mutex_);
    sleepers_++;
    wake_.wait(lock, posted);
    sleepers_--;
  }
}

}  // namespace forerun
