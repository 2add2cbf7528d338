// The threads and buffers that every model of a process shares.
#pragma once
#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace forerun {

// Hold `mutex` while using any other member.
struct Workspace {
  // Packing a large matrix takes seconds, for which no other model's passes should wait.
  enum class Use { passes, packing };

  // One for each set of seats and each use. The child of a fork, which has none of the threads, starts afresh.
  static Workspace& shared(const Seats&, Use = Use::passes);

  Workspace(const Seats& seats, Use use) : use(use), pool(*new Pool(seats)), held(seats.size()) {}

  // Room for `floats` for each thread; call the result with the thread's index.
  auto thread_scratch(long floats) {
    long stride = (floats + 31) / 32 * 32;
    float* start = per_thread.get<float>(stride * pool.threads());
    return [=](int thread) { return start + thread * stride; };
  }

  // The product whose rows a thread has prepared in its own scratch.
  struct alignas(128) Held {
    long serial = -1;
    MatMul product;
  };

  const Use use;
  std::mutex mutex;
  Pool& pool;
  Scratch prepared, row_scales, per_thread, expert_hidden, expert_results, span_sums, shortlists;
  std::vector<Held> held;  // for each thread
  long products_begun = 0;
  Workspace* older = nullptr;
};

}  // namespace forerun
