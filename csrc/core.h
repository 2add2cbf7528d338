// The ops, spread over threads. Whatever indexes memory is checked here; bad input throws std::invalid_argument.
#pragma once
#include <memory>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace forerun {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }

struct Weights : Matrix {
  const Kernels* kernels;
  long bytes;
  std::shared_ptr<char> memory;
};

// Consecutive rows of a matrix, as the checkpoint stores them.
struct Part {
  const char* data;
  Storage storage;
  long rows;
};

struct Block {
  Norm attention_norm;
  Weights qkv;
  Attention attention;
  Weights out;
  Norm mlp_norm;
  Weights up, down;
};

// ops.types.Batch.
struct Batch {
  long rows, sequences, table_width;
  const int64_t *positions, *slots, *prefixes, *masks, *starts, *page_table;
};

// Any thread may call at any time; calls take turns.
class Core {
 public:
  Core(const Kernels& kernels, int threads);

  // `bias` is null or has a value for each row. Throws std::overflow_error if the storage cannot hold a weight.
  Weights pack(const std::vector<Part>& parts, long inputs, Storage, const float* bias, Activation) const;
  void embed(const Weights&, const int64_t* tokens, long count, float* out) const;
  void linear(const float* x, long rows, const Weights&, const Norm&, float* y, bool add) const;

  long value_dim(long head_dim) const { return ceil_div(head_dim, 2 * kernels_.lanes) * 2 * kernels_.lanes; }
  void attend(float* qkv, const Attention&, const Pages&, long layer, const Batch&, float* out) const;
  void move(const Pages&, const std::vector<long>& sources, const std::vector<long>& destinations) const;

  // Runs blocks[layer] on x, [batch.rows][width], for each of these layers.
  void run(const std::vector<Block>& blocks, const std::vector<long>& layers, float* x, long width, const Pages&,
           const Batch&) const;

  std::vector<std::vector<Choice>> choose(const float* logits, long vocabulary, const std::vector<Draw>&,
                                          long count) const;

 private:
  void check(const Weights&) const;
  void check(const Attention&, const Pages&, long layer) const;

  const Kernels& kernels_;
  int threads_;
};

}  // namespace forerun
