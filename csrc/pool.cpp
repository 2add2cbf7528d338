#include "pool.h"

#include <chrono>
#include <system_error>
#include <thread>

#include "kernels.h"

namespace forerun {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto SPIN = std::chrono::microseconds(30);       // bridges the gap between two jobs of a pass
constexpr auto STAY_AWAKE = std::chrono::milliseconds(2);  // bridges the Python between two passes
constexpr long MOST_PREFETCHED = 192 << 10;                // fits in the second level of cache
// A thread claims an eighth of what is left of its own share at once, and a quarter of another's.
constexpr uint32_t OWN_CLAIMS = 8, OTHERS_CLAIMS = 4;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Prefetches, then spins, then yields. Unless it is patient, it gives up after STAY_AWAKE and returns false.
template <class Ready> bool Pool::await(Ready ready, Bytes& upcoming, bool patient) {
  while (!ready()) {
    if (upcoming.begin >= upcoming.end) break;
    for (int i = 0; i < 8; i++, upcoming.begin += CACHE_LINE) __builtin_prefetch(upcoming.begin, 0, 2);
  }
  for (Clock::time_point start;;) {
    for (int i = 0; i < 32; i++) {
      if (ready()) return true;
      relax();
    }
    const auto now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start > STAY_AWAKE && !patient) return false;
    if (now - start > SPIN) std::this_thread::yield();
  }
}

void Pool::run(Work work, const Job& job) {
  const int team = team_for(work);
  const auto began = records ? Clock::now() : Clock::time_point{};
  if (team == 1) job.call(job.body, 0, work.items, 0);
  else job_ = job, share_out(work.items, team);
  if (records) records->push_back({work, team, std::chrono::duration<double>(Clock::now() - began).count()});
}

void Pool::share_out(long items, int team) {
  if (!started_) start_threads();
  // Downwards, so that a thread which has its share can count on its children having theirs.
  for (int thread = team - 1; thread >= 0; thread--) {
    Share& share = shares_[thread];
    const uint64_t begin = items * thread / team, end = items * (thread + 1) / team;
    share.unfinished.store(long(end - begin), std::memory_order_relaxed);
    share.team.store(team, std::memory_order_relaxed);
    share.unclaimed.store(begin | end << 32, std::memory_order_release);
    share.jobs.store(share.jobs.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }
  Bytes upcoming = work(0, team);
  for (int owner = 1; owner < team; owner++) __builtin_prefetch(&shares_[owner]);
  for (int turn = 1; turn <= team; turn++) {
    const Share& share = shares_[turn % team];
    auto finished = [&] { return share.unfinished.load(std::memory_order_acquire) == 0; };
    if (finished()) continue;
    drain(turn % team, 0, upcoming);
    await(finished, upcoming, true);
  }
}

void Pool::start_threads() {
  started_ = true;
  try {
    for (int thread = 1; thread < threads(); thread++) std::thread(&Pool::serve, this, thread).detach();
  } catch (const std::system_error&) {
    // The threads that did start take the shares of those that did not.
  }
}

// The threads wake each other as a binary tree, since each wake-up is a call to the system.
void Pool::wake_children(int thread, int team) {
  if (2 * thread + 1 >= team) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // a child either sees its job or is seen asleep
  for (int child = 2 * thread + 1; child < std::min(team, 2 * thread + 3); child++) {
    Sleeper& sleeper = sleepers_[child];
    if (!sleeper.asleep) continue;
    std::lock_guard lock(sleeper.mutex);
    sleeper.alarm.notify_one();
  }
}

Pool::Range Pool::claim(int owner, bool from_front) {
  std::atomic<uint64_t>& unclaimed = shares_[owner].unclaimed;
  for (uint64_t seen = unclaimed.load(std::memory_order_relaxed);;) {
    const uint32_t begin = uint32_t(seen), end = uint32_t(seen >> 32);
    if (begin >= end) return {0, 0};
    const uint32_t count = std::max(1u, (end - begin) / (from_front ? OWN_CLAIMS : OTHERS_CLAIMS));
    const uint32_t cut = from_front ? begin + count : end - count;
    const uint64_t left = from_front ? cut | uint64_t(end) << 32 : begin | uint64_t(cut) << 32;
    if (unclaimed.compare_exchange_weak(seen, left, std::memory_order_acquire, std::memory_order_relaxed))
      return from_front ? Range{begin, cut} : Range{cut, end};
  }
}

// Does what is unclaimed of one share, and reports it. If there was any, sets this thread's part of what is upcoming.
void Pool::drain(int owner, int thread, Bytes& upcoming) {
  std::atomic<long>& looks = shares_[thread].looks;
  if (owner != thread) looks.store(looks.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  long done = 0;
  for (Range range; (range = claim(owner, owner == thread)).end; done += range.end - range.begin)
    job_.call(job_.body, range.begin, range.end, thread);
  if (!done) return;
  const Upcoming next = job_.upcoming;
  shares_[owner].unfinished.fetch_sub(done, std::memory_order_release);
  if (const int team = team_for(next.work); thread < team) {
    const long begin = next.work.items * thread / team, end = next.work.items * (thread + 1) / team;
    upcoming.begin = next.data + begin * next.item_bytes;
    upcoming.end = upcoming.begin + std::min((end - begin) * next.item_bytes, MOST_PREFETCHED);
  }
}

// A thread helps those at half the team's size from it, a quarter, and so on, so that slow cores are near fast ones.
Pool::Bytes Pool::work(int thread, int team) {
  wake_children(thread, team);
  Bytes upcoming{};
  drain(thread, thread, upcoming);
  for (int distance = team / 2; distance; distance /= 2) drain((thread + distance) % team, thread, upcoming);
  return upcoming;
}

void Pool::serve(int thread) {
  take_seat(seats_[thread]);
  const Share& share = shares_[thread];
  Sleeper& sleeper = sleepers_[thread];
  Bytes upcoming{};
  for (uint32_t served = 0;;) {
    auto posted = [&] { return share.jobs != served; };
    if (!await(posted, upcoming, false)) {
      std::unique_lock lock(sleeper.mutex);
      sleeper.asleep = true;
      sleeper.alarm.wait(lock, posted);
      sleeper.asleep = false;
    }
    served = share.jobs;
    upcoming = work(thread, share.team.load(std::memory_order_relaxed));
  }
}

long Pool::looks() const {
  long total = 0;
  for (const Share& share : shares_) total += share.looks.load(std::memory_order_relaxed);
  return total;
}

}  // namespace forerun
