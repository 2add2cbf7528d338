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

void Pass::multiply(Product* products, long count) {
  const Matrix& like = *products->matrix;
  const long tile_rows = like.storage >= Storage::int8 ? kernels_.integer_tile_rows : kernels_.tile_rows;
  const long row_bytes = like.groups * INPUT_GROUP_BYTES[int(like.storage)];
  product_rows_.clear();
  for (Product* product = products; product < products + count; product++)
    for (long row = 0; row < product->rows; row++) product_rows_.emplace_back(product, row);
  const long rows = long(product_rows_.size());
  if (rows == 0) return;

  char* prepared = workspace_.prepared.get<char>(rows * row_bytes);
  float* row_scales = workspace_.row_scales.get<float>(rows);
  tile_starts_.resize(rows + count);
  long* starts = tile_starts_.data();
  blocks_.clear();
  for (Product* product = products; product < products + count; product++) {
    long tiles = product->tiles = ceil_div(product->rows, tile_rows), blocks = ceil_div(product->rows, BLOCK_ROWS);
    product->starts = starts, product->prepared = prepared, product->row_scales = row_scales;
    for (long tile = 0; tile <= tiles; tile++) *starts++ = tile * product->rows / tiles;
    prepared += product->rows * row_bytes, row_scales += product->rows;
    for (long block = 0; block < blocks; block++)
      blocks_.push_back({product, block * tiles / blocks, (block + 1) * tiles / blocks});
  }

  auto scratch = workspace_.thread_scratch(like.groups * GROUP);
  auto prepare = [&](long item, int thread) {
    kernels_.prepare(*product_rows_[item].first, product_rows_[item].second, scratch(thread));
  };
  if (rows * like.inputs >= WORTH_SHARING) workspace_.pool.run(rows, prepare, upcoming(count == 1 ? &like : nullptr));
  else
    for (long item = 0; item < rows; item++) prepare(item, 0);

  const Block* blocks = blocks_.data();
  const long panels = like.panels;
  share(long(blocks_.size()) * panels, [&kernels = kernels_, blocks, panels](long item, int) {
    long index = item < panels ? 0 : item / panels;
    kernels.multiply(*blocks[index].product, item - index * panels, blocks[index].first_tile, blocks[index].end_tile);
  });
}

void Pass::run(const step::Product& step) {
  Product product{&step.weights,          step.norm.view(), rows_of(step.x), nullptr,
                  rows_of(step.residual), at(step.out, 0),  batch_.rows};
  multiply(&product, 1);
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
  std::vector<Product> ups, downs;
  for (long expert = 0; expert < experts; expert++) {
    long first = firsts[expert], rows = firsts[expert + 1] - first;
    if (rows == 0) continue;
    ups.push_back({&step.up[expert], {}, rows_of(step.x), &sources[first], {}, hidden + first * inner, rows});
    downs.push_back({&step.down[expert], {}, {hidden + first * inner, inner}, nullptr, {}, results + first * width, rows});
  }
  const Matrix* after = std::exchange(next_, nullptr);
  multiply(ups.data(), long(ups.size()));
  next_ = after;
  multiply(downs.data(), long(downs.size()));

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
