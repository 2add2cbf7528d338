// Products with one matrix, and with the experts that the rows chose.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "pass.h"

namespace forerun {
namespace {

constexpr long BLOCK_ROWS = 96;  // read the weights once for this many rows, whose inputs stay in the cache
constexpr long FLOATS_PREPARED_BY_EACH = 8 << 10;  // more take longer than a job of their own would
constexpr long PREPARING_WORK = 8;                 // preparing a float takes about as long as reading so many bytes

long prepared_bytes(const MatMul& product) {
  return ceil_div(product.rows * product.matrix->row_bytes, CACHE_LINE) * CACHE_LINE;
}

// What `prepare` and `multiply` need of each thread, in whole cache lines.
long scratch_floats(const std::vector<MatMul>& products) {
  long floats = 0;
  for (const MatMul& product : products) {
    const Matrix& matrix = *product.matrix;
    const long expanded_bytes = matrix.panel_bytes * 8 / matrix.format.bits;
    floats = std::max({floats, 2 * matrix.groups * GROUP, ceil_div(expanded_bytes, sizeof(float))});
  }
  return ceil_div(floats, CACHE_LINE) * CACHE_LINE;
}

}  // namespace

void Pass::add_product(const Weights& weights, const MatMul& whole) {
  if (whole.rows == 0) return;
  for (const Piece& piece : weights.pieces) {
    MatMul product = whole;
    product.matrix = &piece;
    product.y.data += piece.first_output;
    if (weights.pieces.back().gate_only && !piece.gate_only) product.residual = {};
    if (product.residual.data) product.residual.data += piece.first_output;
    (piece.gate_only ? gates_ : products_).push_back(product);
  }
}

void Pass::multiply() {
  multiply(products_, gates_.empty() ? next_ : gates_[0].matrix);
  multiply(gates_, next_);
}

void Pass::multiply(std::vector<MatMul>& products, const Matrix* next) {
  if (products.empty()) return;
  const Work work = divide_into_blocks(products);
  // One row is prepared sooner by each thread for itself than by one for all, who would wait and then fetch it.
  auto is_small = [](const MatMul& p) { return p.rows == 1 || p.rows * p.matrix->inputs <= FLOATS_PREPARED_BY_EACH; };
  if (std::all_of(products.begin(), products.end(), is_small)) multiply_own_inputs(products, work, next);
  else multiply_shared_inputs(products, work, next);
  products.clear();
}

// Cuts the products' rows into tiles, and gathers those into blocks.
Work Pass::divide_into_blocks(std::vector<MatMul>& products) {
  long rows = 0;
  for (const MatMul& product : products) rows += product.rows;
  tile_starts_.resize(rows + products.size());
  long* starts = tile_starts_.data();
  Work work{};
  blocks_.clear();
  for (MatMul& product : products) {
    const long tiles = product.tiles = ceil_div(product.rows, product.matrix->tile_rows);
    product.starts = starts;
    for (long tile = 0; tile <= tiles; tile++) *starts++ = tile * product.rows / tiles;
    for (long block = 0, blocks = ceil_div(product.rows, BLOCK_ROWS); block < blocks; block++) {
      blocks_.push_back({&product, block * tiles / blocks, (block + 1) * tiles / blocks, work.items});
      work.items += product.matrix->panels;
    }
    work.bytes += work_of(*product.matrix, product.rows).bytes;
  }
  return work;
}

const Pass::Block& Pass::block_of(long item) const {
  return std::partition_point(blocks_.begin() + 1, blocks_.end(),
                              [=](const Block& b) { return b.first_item <= item; })[-1];
}

// One job prepares the rows, and a second multiplies them.
void Pass::multiply_shared_inputs(std::vector<MatMul>& products, Work work, const Matrix* next) {
  long bytes = 0, floats = 0;
  product_rows_.clear();
  for (const MatMul& product : products) {
    bytes += prepared_bytes(product), floats += product.rows * product.matrix->inputs;
    for (long row = 0; row < product.rows; row++) product_rows_.emplace_back(&product, row);
  }
  const long rows = long(product_rows_.size());
  char* prepared = workspace_.prepared.get<char>(bytes);
  float* row_scales = workspace_.row_scales.get<float>(rows);
  for (MatMul& product : products) {
    product.prepared = prepared, product.row_scales = row_scales;
    prepared += prepared_bytes(product), row_scales += product.rows;
  }
  auto scratch = workspace_.thread_scratch(scratch_floats(products));
  auto prepare = [&](long item, int thread) {
    kernels_.prepare(*product_rows_[item].first, product_rows_[item].second, scratch(thread));
  };
  workspace_.pool.run({rows, floats * PREPARING_WORK}, prepare,
                      upcoming(products.size() == 1 ? products[0].matrix : nullptr));
  auto multiply_panel = [this, scratch](long item, int thread) {
    const Block& block = block_of(item);
    kernels_.multiply(*block.product, item - block.first_item, block.first_tile, block.end_tile,
                      (char*)scratch(thread));
  };
  workspace_.pool.run(work, multiply_panel, upcoming(next));
}

// One job, in which a thread prepares a product's rows when it comes to its first panel of that product.
void Pass::multiply_own_inputs(const std::vector<MatMul>& products, Work work, const Matrix* next) {
  long bytes = 0, rows = 0;
  for (const MatMul& product : products)
    bytes = std::max(bytes, prepared_bytes(product)), rows = std::max(rows, product.rows);
  const long prepared_at = scratch_floats(products), scales_at = prepared_at + bytes / long(sizeof(float));
  auto scratch = workspace_.thread_scratch(scales_at + rows);
  const long first_serial = workspace_.products_begun;
  workspace_.products_begun += long(products.size());
  auto multiply_panel = [=, first = products.data(), held = workspace_.held.data()](long item, int thread) {
    const Block& block = block_of(item);
    const long panel = item - block.first_item, serial = first_serial + (block.product - first);
    float* own_scratch = scratch(thread);
    MatMul& own = held[thread].product;
    if (std::exchange(held[thread].serial, serial) != serial) {
      own = *block.product;
      own.prepared = (char*)(own_scratch + prepared_at), own.row_scales = own_scratch + scales_at;
      const char* weights = own.matrix->data + panel * own.matrix->panel_bytes;
      for (long at = 0; at < PREFETCH_DISTANCE; at += CACHE_LINE) __builtin_prefetch(weights + at, 0, 2);
      for (long row = 0; row < own.rows; row++) kernels_.prepare(own, row, own_scratch);
    }
    kernels_.multiply(own, panel, block.first_tile, block.end_tile, (char*)own_scratch);
  };
  workspace_.pool.run(work, multiply_panel, upcoming(next));
}

void Pass::add(const step::MatMul& step) {
  const Rows x = rows_of(step.x), residual = rows_of(step.residual), y = rows_of(step.out);
  add_product(step.weights, {nullptr, step.norm.view(), x, nullptr, residual, y, batch_.rows});
}

// An insertion sort. A NaN ranks first, and so spoils every weight.
template <class Score> static void choose_best(long experts, long count, float* chosen, float* scores, Score score_of) {
  for (long expert = 0; expert < experts; expert++) {
    const float score = score_of(expert);
    long place = std::min(expert, count);
    for (; place > 0 && (score > scores[place - 1] || std::isnan(score)); place--)
      if (place < count) chosen[place] = chosen[place - 1], scores[place] = scores[place - 1];
    if (place < count) chosen[place] = float(expert), scores[place] = score;
  }
}

void Pass::run(const step::Route& step) {
  const long experts = step.logits.width, count = step.out.width / 2;
  each_row(experts * count, [&](long row) {
    const float* logits = at(step.logits, row);
    float *chosen = at(step.out, row), *weights = chosen + count;
    choose_best(experts, count, chosen, weights, [&](long expert) { return logits[expert]; });
    const float top = weights[0], *summed = step.renormalize ? weights : logits;
    float total = 0;
    for (long i = 0; i < (step.renormalize ? count : experts); i++) total += std::exp(summed[i] - top);
    for (long i = 0; i < count; i++)
      weights[i] = std::exp(weights[i] - top) / total * (step.scales.empty() ? 1 : step.scales[long(chosen[i])]);
  });
}

void Pass::run(const step::SigmoidRoute& step) {
  const long experts = step.logits.width, count = step.out.width / 2;
  each_row(experts * count, [&](long row) {
    auto sigmoid = [logits = at(step.logits, row)](long expert) { return 1 / (1 + std::exp(-logits[expert])); };
    float *chosen = at(step.out, row), *weights = chosen + count, total = 0;
    choose_best(experts, count, chosen, weights,
                [&](long expert) { return sigmoid(expert) + (step.bias.empty() ? 0 : step.bias[expert]); });
    for (long i = 0; i < count; i++) total += weights[i] = sigmoid(long(chosen[i]));
    if (step.renormalize)
      for (long i = 0; i < count; i++) weights[i] /= total + step.eps;
  });
}

// Sorts the choices by expert, so that each chosen expert is one product over its own rows.
void Pass::run(const step::Experts& step) {
  const long experts = long(step.up.size()), count = step.routing.width / 2, choices = batch_.rows * count;
  const long inner = step.up[0].outputs, width = step.out.width;
  std::vector<long> firsts(experts + 1), places(choices), sources(choices);
  for (long choice = 0; choice < choices; choice++) {
    float expert = at(step.routing, choice / count)[choice % count];
    require(expert >= 0 && expert < float(experts), "A row chose an expert that does not exist.");
    firsts[(places[choice] = long(expert)) + 1]++;
  }
  std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  std::vector<long> ends = firsts;
  for (long choice = 0; choice < choices; choice++) sources[places[choice] = ends[places[choice]]++] = choice / count;

  float* hidden = workspace_.expert_hidden.get<float>(choices * inner);
  float* results = workspace_.expert_results.get<float>(choices * width);
  for (long expert = 0; expert < experts; expert++) {
    long first = firsts[expert], rows = firsts[expert + 1] - first;
    add_product(step.up[expert],
                {nullptr, {}, rows_of(step.x), sources.data() + first, {}, {hidden + first * inner, inner}, rows});
  }
  const Matrix* after = std::exchange(next_, nullptr);
  multiply();
  next_ = after;
  for (long expert = 0; expert < experts; expert++) {
    long first = firsts[expert], rows = firsts[expert + 1] - first;
    add_product(step.down[expert],
                {nullptr, {}, {hidden + first * inner, inner}, nullptr, {}, {results + first * width, width}, rows});
  }
  multiply();

  each_row(count * width / 4, [&](long row) {
    float* out = at(step.out, row);
    std::fill_n(out, width, 0.f);
    for (long i = 0; i < count; i++) {
      const float *result = results + places[row * count + i] * width, weight = at(step.routing, row)[count + i];
      for (long column = 0; column < width; column++) out[column] += weight * result[column];
    }
    if (!step.residual.width) return;
    const float* residual = at(step.residual, row);
    for (long column = 0; column < width; column++) out[column] += residual[column];
  });
}

}  // namespace forerun
