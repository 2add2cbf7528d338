// The ops, spread over threads. Whatever indexes memory is checked here; bad input throws std::invalid_argument.
#pragma once
#include <array>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace forerun {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }

// Values are kept in whole pairs of vectors.
inline long padded(const Kernels& kernels, long dim) { return ceil_div(dim, 2 * kernels.lanes) * 2 * kernels.lanes; }

// Consecutive outputs of a matrix that are packed alike.
struct Piece : Matrix {
  long first_output;
  std::shared_ptr<char> memory;
  long bytes;  // of `memory`, which holds all that the matrix points to
};

struct Weights {
  const Kernels* kernels;
  long inputs, outputs, bytes;
  Activation activation;
  std::vector<Piece> pieces;  // gates on their own come last

  // One row of a matrix without a gate, or one of `slices` parts of that row.
  void unpack(long output, float* row, long slice = 0, long slices = 1) const;
  // All but the pieces' memory, for Core::adopt in the same build of the core.
  std::string describe() const;
};

// Consecutive rows of a matrix, as the checkpoint stores them.
struct Part {
  const char* data;
  Storage storage;
  long rows;
};

// The same for ops.blocks.QuantizedMatrix: its first row, which the others follow without gaps.
struct QuantizedPart {
  QuantizedRow first;
  long rows;
};

// Whether the kernels multiply this format.
bool has_layout(const Format&);

// The length of each field of a QuantizedRow.
using RowBytes = std::array<long, 5>;
RowBytes row_bytes(const Format&, long inputs);

// ops.types.Batch.
struct Batch {
  long rows, sequences, table_width;
  const int64_t *tokens, *positions, *slots, *prefixes, *masks, *starts, *page_table, *window_table, *states;
};

// step.StateSlots.
struct StateSlots {
  long own, restore, save, save_at;
};

// ops.types.States, with the floats of one state and of one record.
struct States {
  long layers, slots, running, guesses, state_floats, record_floats;
  float *committed, *records;

  float* state(long layer, long slot) const { return committed + (layer * slots + slot) * state_floats; }
  float* record(long layer, long slot, long guess) const {
    return records + ((layer * running + slot) * guesses + guess) * record_floats;
  }
};

// ops.state.State. A program names each of these by its place.
struct State {
  std::vector<Pages> pages;
  std::vector<States> recurrent;
};

// The two recurrent kinds of ops.state.
struct Convolution {
  long channels, width;
};
struct Recurrence {
  long heads, key_dim, value_dim;
};

class Program;

// Any thread may call at any time; calls take turns.
class Core {
 public:
  // A thread for each seat.
  Core(const Kernels& kernels, Seats seats);

  // `bias` is null or has a value for each row. Throws std::overflow_error if the storage cannot hold a weight.
  Weights pack(const std::vector<Part>& parts, long inputs, Storage, const float* bias, Activation) const;
  // The same, with no rounding. `order` is null or has the input of each column.
  Weights pack(const std::vector<QuantizedPart>& parts, long inputs, const Format&, const int64_t* order,
               const float* bias, Activation) const;
  // The matrix whose rows are those of `parts`, which have no activation. None holds both gates and up projections.
  Weights join(const std::vector<Weights>& parts, Activation) const;
  // The matrix that was described, on copies of its pieces' memory. They are only read.
  Weights adopt(const std::string& description,
                const std::vector<std::pair<std::shared_ptr<char>, long>>& memory) const;
  void embed(const Weights&, const int64_t* tokens, long count, float* out) const;
  void linear(const float* x, long rows, const Weights&, float* y) const;

  const Kernels& kernels() const { return kernels_; }
  long value_dim(long head_dim) const { return padded(kernels_, head_dim); }
  void move(const Pages&, const std::vector<long>& sources, const std::vector<long>& destinations) const;

  // Ops.advance. `Kind` is Convolution or Recurrence.
  template <class Kind>
  void advance(const Kind&, const States&, const StateSlots&, long end, const std::vector<long>& path) const;

  // Runs the steps from `first` to `end` on `buffers`, which holds program.row_floats() for each of the batch's rows.
  // For steps that need nothing else of it, the batch may have no sequences.
  void run(const Program&, long first, long end, float* buffers, const Batch&, const State&) const;

  std::vector<std::vector<Choice>> sample(const float* logits, long vocabulary, const std::vector<RowSamplingParams>&,
                                          long count) const;

  // Moves each matrix of the program to the NUMA nodes of the threads that will read it.
  void place(const Program&) const;

  // For tests and profiles: the jobs that run on these seats while `body` does, and how many looks they took.
  std::pair<std::vector<JobRecord>, long> record_jobs(const std::function<void()>& body) const;

 private:
  void check(const Weights&) const;

  const Kernels& kernels_;
  Seats seats_;
};

}  // namespace forerun
