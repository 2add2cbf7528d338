// Threads that share the items of one job at a time.
#pragma once
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

#include "placement.h"

namespace forerun {

// The size of a job. `bytes` is what it reads from memory, or as many as take as long as its arithmetic.
struct Work {
  long items, bytes;
};

// What the next job will read: `data` has its items one after another. An idle thread fetches the start of its share.
struct Upcoming {
  const char* data = nullptr;
  long item_bytes = 0;
  Work work = {};
};

// How a job was shared out, for tests and profiles.
struct JobRecord {
  Work work;
  int threads;
  double seconds;
};

// A job wakes only as many threads as its size repays, its team. Each starts on a contiguous share, so that it reads
// memory in one stream, reports, and then takes from the ends of a few others' shares. The calling thread takes
// whatever is left, so a thread that the system has not scheduled holds up only what it has claimed.
class Pool {
 public:
  // The first seat stands for the calling thread, which is never moved: the threads that it starts would inherit that.
  explicit Pool(const Seats& seats) : seats_(seats), shares_(seats.size()), sleepers_(seats.size()) {}
  ~Pool() = delete;  // its threads last as long as the process

  const Seats& seats() const { return seats_; }
  int threads() const { return int(seats_.size()); }
  int team_for(Work work) const {
    return int(std::max(1L, std::min({work.items, work.bytes / BYTES_WORTH_A_THREAD, long(threads())})));
  }

  // Calls body(item, thread) for each item. The body must not throw, and only one thread may call at a time.
  template <class Body> void run(Work work, const Body& body, Upcoming upcoming = {}) {
    auto call = [](const void* erased, long begin, long end, int thread) {
      for (long item = begin; item < end; item++) (*(const Body*)erased)(item, thread);
    };
    run(work, {call, &body, upcoming});
  }

  std::vector<JobRecord>* records = nullptr;  // if set, each job adds itself
  // How often a thread has looked at another's share. Each look may take a cache line from its owner.
  long looks() const;

 private:
  static constexpr long BYTES_WORTH_A_THREAD = 24 << 10;  // they take one core about as long as two hand-overs

  struct Job {
    void (*call)(const void* body, long begin, long end, int thread);
    const void* body;
    Upcoming upcoming;
  };
  struct Range {
    uint32_t begin, end;
  };
  struct Bytes {
    const char *begin, *end;
  };
  // The one line that a job writes for a thread, and that the thread waits on.
  struct alignas(128) Share {
    std::atomic<uint64_t> unclaimed{0};  // a Range
    std::atomic<long> unfinished{0};
    std::atomic<uint32_t> jobs{0};
    std::atomic<int> team{0};
    alignas(128) std::atomic<long> looks{0};
  };
  struct alignas(128) Sleeper {
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable alarm;
  };

  void run(Work, const Job&);
  void share_out(long items, int team);
  void start_threads();
  void wake_children(int thread, int team);
  Range claim(int owner, bool from_front);
  void drain(int owner, int thread, Bytes& upcoming);
  Bytes work(int thread, int team);
  void serve(int thread);
  template <class Ready> static bool await(Ready, Bytes& upcoming, bool patient);

  const Seats seats_;
  std::vector<Share> shares_;
  std::vector<Sleeper> sleepers_;
  bool started_ = false;
  alignas(128) Job job_{};  // may be read only while holding an unfinished item
};

}  // namespace forerun
