// The steps of one pass over some rows. It has the workspace to itself for as long as it lives.
#pragma once
#include "core.h"
#include "workspace.h"

namespace forerun {

class Pass {
 public:
  Pass(const Kernels& kernels, Workspace& workspace)
      : kernels_(kernels), workspace_(workspace), turn_(workspace.mutex) {}

  // `next`, here and below, is the matrix to fetch while waiting, or null.
  void linear(const float* x, long rows, const Weights&, const Norm&, float* y, bool add, const Weights* next);

  // Checks the batch against the cache. Call it before `attend`.
  void place(const Batch&, const Pages&);
  void attend(float* qkv, const Attention&, const Pages&, long layer, float* out, const Weights* next);

  void block(const Block&, long layer, float* x, const Pages&, const Weights* next);

 private:
  struct Rotations {
    const float* frequencies;
    float gain;
    std::vector<float> table;
  };

  template <class Body> void each_row(long rows, long width, const Body& body, const Weights* next);
  const float* rotations(const Attention&);
  void tile_queries(const Attention&);

  const Kernels& kernels_;
  Workspace& workspace_;
  std::lock_guard<std::mutex> turn_;
  std::vector<long> tile_starts_;
  std::vector<Row> rows_;
  std::vector<long> sequence_ends_;
  long most_slots_ = 0;
  std::vector<Rotations> rotations_;
  std::vector<QueryTile> tiles_;
};

}  // namespace forerun
