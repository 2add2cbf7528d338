// A program as the core replays it: a step for each operation of ops.operations, which says what they compute.
#pragma once
#include <variant>

#include "core.h"

namespace forerun {

// Of a buffer [rows][stride] that begins `offset * rows` floats into a pass's memory. A width of 0 is no operand.
struct Columns {
  long offset = 0, stride = 0, start = 0, width = 0;
};

namespace step {

using Floats = std::vector<float>;  // empty for none

inline const float* optional(const Floats& floats) { return floats.empty() ? nullptr : floats.data(); }

struct OwnedNorm {
  Floats weight, bias;
  float eps = 0;
  Norm view() const { return {optional(weight), optional(bias), eps}; }
};

// A tap, a sum across ranks or n-gram embeddings: the caller's to do.
struct Skip {};

struct Embed {
  Columns out;
  Weights table;
  bool by_position;
  long first, whole;  // the number of its first row, among those of all ranks
};

struct Normalize {
  Columns out, x, mean_square;
  OwnedNorm norm;  // as wide as a run of columns
};

struct Dot {
  Columns out, first, second;
  float scale;
};

struct MatMul {
  Columns out, x, residual;
  Weights weights;
  OwnedNorm norm;
};

constexpr int64_t LONG_TEXT = int64_t(1) << 40;  // As in ops/types.py.

struct RoPE {
  Columns out, x;
  long head_dim;
  Floats frequencies;
  float gain;
  Floats long_frequencies{};  // If any, for the rows whose position has LONG_TEXT added.
  long shift = 0;
  long table = 0;             // Program::add sets it. Steps with equal angles have the same.
};

struct PositionGain {
  Columns out;
  float beta;
  long period;
};

// Here and below, `storage` is a place in State.
struct Store {
  Columns keys, values;
  long storage, layer;
  bool sliding;
};

struct Attend {
  Columns out, queries;
  long storage, layer, window;
  float scale;
  Floats sinks;
  long last = 0;
  Columns selection{};
  long group = 1;
};

struct Select {
  Columns out, queries;
  long storage, layer, group;
};

struct Route {
  Columns out, logits;
  bool renormalize;
  Floats scales;
};

struct SigmoidRoute {
  Columns out, logits;
  bool renormalize;
  Floats bias;
  float eps;
};

struct Experts {
  Columns out, x, routing, residual;
  std::vector<Weights> up, down;
};

struct Convolve {
  Columns out, x;
  long storage, layer;
  Floats weight, bias;  // the weight is [width][channels]
};

struct GatedDeltaRule {
  Columns out, queries, keys, values, beta, step;
  long storage, layer, key_dim;
  Floats log_rate, step_bias;
};

struct SelectiveScan {
  Columns out, queries, keys, values, step;
  long storage, layer, key_dim;
  Floats log_rate, step_bias, skip;
};

struct Map {
  Columns out, x;
  Function function;
  float scale;
  Floats weight;
};

struct Combine {
  Columns out, first, second;
  bool multiply;
};

struct Join {
  Columns out;
  std::vector<Columns> parts;
};

using Any = std::variant<Skip, Embed, Normalize, Dot, Join, MatMul, RoPE, Store, Attend, Select, Route, Experts,
                         Convolve, GatedDeltaRule, SelectiveScan, PositionGain, SigmoidRoute, Map, Combine>;

}  // namespace step

// Whatever does not depend on a pass's batch and state is checked once, as a step is added.
class Program {
 public:
  Program(const Kernels& kernels, long row_floats) : kernels_(&kernels), row_floats_(row_floats) {}

  void add(step::Any);

  const Kernels& kernels() const { return *kernels_; }
  long row_floats() const { return row_floats_; }
  const std::vector<step::Any>& steps() const { return steps_; }
  // The product that runs next, or null if there is none or routing has yet to choose it.
  const step::MatMul* product_after(long place) const;
  // Fetches the description of later steps. A pass streams more weights than the caches hold, so none is left there.
  void fetch_ahead(long place) const;
  // Whether the step after this one is a product that can share its job: each leaves the other's operands alone.
  bool shares_job_with_next(long place) const { return shares_job_[place]; }

 private:
  long table_for(const step::RoPE&) const;

  const Kernels* kernels_;
  long row_floats_;
  std::vector<step::Any> steps_;
  std::vector<long> next_products_;  // for the steps up to the last product, the place of the next
  std::vector<bool> shares_job_;
};

}  // namespace forerun
