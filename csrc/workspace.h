// The threads and buffers that every model of a process shares.
#pragma once
#include "memory.h"
#include "pool.h"

namespace forerun {

// Hold `mutex` while using any other member.
struct Workspace {
  // One for each thread count. The child of a fork, which has none of the threads, starts afresh.
  static Workspace& shared(int threads);

  explicit Workspace(int threads) : pool(*new Pool(threads)) {}

  // Room for `floats` for each thread; call the result with the thread's index.
  auto thread_scratch(long floats) {
    long stride = (floats + 31) / 32 * 32;
    float* start = per_thread.get<float>(stride * pool.threads());
    return [=](int thread) { return start + thread * stride; };
  }

  std::mutex mutex;
  Pool& pool;
  Arena weights;
  Scratch prepared, row_scales, per_thread, expert_hidden, expert_results;
  Workspace* older = nullptr;
};

}  // namespace forerun
