// Threads that share the items of one job at a time.
#pragma once
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace forerun {

// What the next job will read. A thread with nothing to do fetches the start of its share.
struct Upcoming {
  const char* data = nullptr;
  long bytes = 0;
};

// Each thread starts on a contiguous share, so that it reads memory in one stream, and then takes from the ends of the
// others'. A job is over when its items are done, so a thread that the system has not scheduled delays nobody.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {}
  ~Pool() = delete;  // its threads last as long as the process

  int threads() const { return int(shares_.size()); }

  // Calls body(item, thread) for each item. The body must not throw, and only one thread may call at a time.
  template <class Body> void run(long items, const Body& body, Upcoming upcoming = {}) {
    run(items,
        {[](const void* erased, long item, int thread) { (*(const Body*)erased)(item, thread); }, &body, upcoming});
  }

 private:
  struct Job {
    void (*call)(const void* body, long item, int thread);
    const void* body;
    Upcoming upcoming;
  };
  struct Range {
    uint32_t begin, end;
  };
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
  };

  void run(long items, const Job& job);
  void start_threads();
  Range claim(int owner, bool from_front);
  Upcoming work(int thread);
  void serve(int thread);

  std::vector<Share> shares_;
  alignas(128) std::atomic<uint64_t> generation_{0};
  Job job_{};  // may be read only while holding an unfinished item
  alignas(128) std::atomic<long> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  bool started_ = false;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace forerun
