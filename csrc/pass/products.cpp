// Products with one matrix, and with the experts that the rows chose.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "pass.h"

namespace forerun {
namespace {

constexpr long BLOCK_ROWS = 96;  // read the weights once for this many rows, whose inputs stay in the cache

}  // namespace

void Pass::add_product(const Weights& weights, const Product& whole) {
  if (whole.rows == 0) return;
  for (const Piece& piece : weights.pieces) {
    Product product = whole;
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

void Pass::multiply(std::vector<Product>& products, const Matrix* next) {
  if (products.empty()) return;
  auto bytes_of = [](const Product& product) {
    return ceil_div(product.rows * product.matrix->row_bytes, CACHE_LINE) * CACHE_LINE;
  };
  long bytes = 0, groups = 0;
  product_rows_.clear();
  for (const Product& product : products) {
    bytes += bytes_of(product), groups = std::max(groups, product.matrix->groups);
    for (long row = 0; row < product.rows; row++) product_rows_.emplace_back(&product, row);
  }
  const long rows = long(product_rows_.size());

  char* prepared = workspace_.prepared.get<char>(bytes);
  float* row_scales = workspace_.row_scales.get<float>(rows);
  tile_starts_.resize(rows + products.size());
  long *starts = tile_starts_.data(), items = 0;
  blocks_.clear();
  for (Product& product : products) {
    long tiles = product.tiles = ceil_div(product.rows, product.matrix->tile_rows);
    product.starts = starts, product.prepared = prepared, product.row_scales = row_scales;
    for (long tile = 0; tile <= tiles; tile++) *starts++ = tile * product.rows / tiles;
    prepared += bytes_of(product), row_scales += product.rows;
    for (long block = 0, blocks = ceil_div(product.rows, BLOCK_ROWS); block < blocks; block++) {
      blocks_.push_back({&product, block * tiles / blocks, (block + 1) * tiles / blocks, items});
      items += product.matrix->panels;
    }
  }

  auto scratch = workspace_.thread_scratch(64 * groups * GROUP);
  auto prepare = [&](long item, int thread) {
    kernels_.prepare(*product_rows_[item].first, product_rows_[item].second, scratch(thread));
  };
  if (rows * groups * GROUP >= WORTH_SHARING)
    workspace_.pool.run(rows, prepare, upcoming(products.size() == 1 ? products[0].matrix : nullptr));
  else
    for (long item = 0; item < rows; item++) prepare(item, 0);

  const Block *begin = blocks_.data(), *end = begin + blocks_.size();
  auto multiply_panel = [&kernels = kernels_, begin, end, scratch](long item, int thread) {
    const Block& block = std::partition_point(begin + 1, end, [=](const Block& b) { return b.first_item <= item; })[-1];
    kernels.multiply(*block.product, item - block.first_item, block.first_tile, block.end_tile, (char*)scratch(thread));
  };
  workspace_.pool.run(items, multiply_panel, upcoming(next));
  products.clear();
}

void Pass::run(const step::Product& step) {
  const Rows x = rows_of(step.x), residual = rows_of(step.residual), y = rows_of(step.out);
  add_product(step.weights, {nullptr, step.norm.view(), x, nullptr, residual, y, batch_.rows});
  multiply();
}

void Pass::run(const step::Route& step) {
  const long experts = step.logits.width, count = step.out.width / 2;
  each_row(experts * count, [&](long row) {
    const float* logits = at(step.logits, row);
    float *chosen = at(step.out, row), *weights = chosen + count;
    // An insertion sort. A NaN ranks first, and so spoils every weight.
    auto beats = [&](float logit, float other) { return logit > other || std::isnan(logit); };
    for (long expert = 0; expert < experts; expert++) {
      long place = std::min(expert, count);
      for (; place > 0 && beats(logits[expert], weights[place - 1]); place--)
        if (place < count) chosen[place] = chosen[place - 1], weights[place] = weights[place - 1];
      if (place < count) chosen[place] = float(expert), weights[place] = logits[expert];
    }
    const float top = weights[0], *summed = step.renormalize ? weights : logits;
    float total = 0;
    for (long i = 0; i < (step.renormalize ? count : experts); i++) total += std::exp(summed[i] - top);
    for (long i = 0; i < count; i++)
      weights[i] = std::exp(weights[i] - top) / total * (step.scales.empty() ? 1 : step.scales[long(chosen[i])]);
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
