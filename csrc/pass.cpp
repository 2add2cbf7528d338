#include "pass.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

constexpr long BLOCK_ROWS = 96;          // read the weights once for this many rows, whose inputs stay in the cache
constexpr long WORTH_SHARING = 8 << 10;  // floats; the caller handles fewer in less time than it takes to share them

Upcoming upcoming(const Weights* next) {
  return next ? Upcoming{next->data, next->panels * next->panel_bytes} : Upcoming{};
}

}  // namespace

template <class Body> void Pass::each_row(long rows, long width, const Body& body, const Weights* next) {
  if (rows * width >= WORTH_SHARING) return workspace_.pool.run(rows, body, upcoming(next));
  for (long row = 0; row < rows; row++) body(row, 0);
}

void Pass::linear(const float* x, long rows, const Weights& weights, const Norm& norm, float* y, bool add,
                  const Weights* next) {
  if (rows == 0) return;
  long tile_rows = weights.storage >= Storage::int8 ? kernels_.integer_tile_rows : kernels_.tile_rows;
  long tiles = ceil_div(rows, tile_rows), blocks = ceil_div(rows, BLOCK_ROWS);
  char* prepared = workspace_.prepared.get<char>(rows * weights.groups * INPUT_GROUP_BYTES[int(weights.storage)]);
  float* row_scales = workspace_.row_scales.get<float>(rows);
  tile_starts_.resize(tiles + 1);
  for (long tile = 0; tile <= tiles; tile++) tile_starts_[tile] = tile * rows / tiles;
  const Product product{&weights, norm, x, y, add, rows, tiles, tile_starts_.data(), prepared, row_scales};
  auto scratch = workspace_.thread_scratch(weights.groups * GROUP);
  each_row(
      rows, weights.inputs, [&](long row, int thread) { kernels_.prepare(product, row, scratch(thread)); }, &weights);
  auto multiply = [&](long item, int) {
    if (blocks == 1) return kernels_.multiply(product, item, 0, tiles);
    long block = item / weights.panels;
    kernels_.multiply(product, item % weights.panels, block * tiles / blocks, (block + 1) * tiles / blocks);
  };
  workspace_.pool.run(blocks * weights.panels, multiply, upcoming(next));
}

void Pass::place(const Batch& batch, const Pages& pages) {
  require(batch.starts[0] == 0 && batch.starts[batch.sequences] == batch.rows &&
              std::is_sorted(batch.starts, batch.starts + batch.sequences + 1),
          "The batch's starts must rise from 0 to its number of rows.");
  long capacity = std::min(batch.table_width * PAGE_SLOTS, 1L << 30);
  for (long sequence = 0; sequence < batch.sequences; sequence++) {
    const int64_t* table = batch.page_table + sequence * batch.table_width;
    long slots = 0;
    for (long i = batch.starts[sequence]; i < batch.starts[sequence + 1]; i++) {
      Row row{table, long(batch.positions[i]), long(batch.slots[i]), long(batch.prefixes[i]), uint64_t(batch.masks[i])};
      long guesses = row.mask ? 64 - __builtin_clzll(row.mask) : 0;
      require(row.slot >= 0 && row.slot < capacity && row.prefix >= 0 && row.prefix <= capacity - guesses,
              "A row's slot, prefix or mask lies outside its sequence's pages.");
      require(row.prefix + guesses > 0, "A row must see at least one slot.");
      slots = std::max({slots, row.slot + 1, row.prefix + guesses});
      rows_.push_back(row);
    }
    for (long page = 0; page < ceil_div(slots, PAGE_SLOTS); page++)
      require(table[page] >= 0 && table[page] < pages.pages, "The page table names a page outside the cache.");
    most_slots_ = std::max(most_slots_, slots);
    sequence_ends_.push_back(long(rows_.size()));
  }
}

// Layers with equal frequencies share one table.
const float* Pass::rotations(const Attention& attention) {
  if (!attention.frequencies) return nullptr;
  size_t dim = attention.head_dim, half = dim / 2;
  for (const Rotations& known : rotations_)
    if (known.gain == attention.gain && std::equal(known.frequencies, known.frequencies + half, attention.frequencies))
      return known.table.data();
  std::vector<float> table(rows_.size() * dim);
  auto fill = [&](long row, int) {
    for (size_t i = 0; i < half; i++) {
      float angle = float(rows_[row].position) * attention.frequencies[i];
      table[row * dim + i] = std::cos(angle) * attention.gain;
      table[row * dim + half + i] = std::sin(angle) * attention.gain;
    }
  };
  each_row(long(rows_.size()), 16 * attention.head_dim, fill, nullptr);
  rotations_.push_back({attention.frequencies, attention.gain, std::move(table)});
  return rotations_.back().table.data();
}

// Head by head, so that a thread's tiles read the same keys one after another.
void Pass::tile_queries(const Attention& attention) {
  tiles_.clear();
  long share = attention.heads / attention.kv_heads;
  for (long kv_head = 0; kv_head < attention.kv_heads; kv_head++) {
    long first = 0;
    for (long end : sequence_ends_) {
      for (long left = ceil_div(end * share - first, kernels_.tile_rows); left > 0; left--) {
        long count = ceil_div(end * share - first, left);
        tiles_.push_back({kv_head, first, count});
        first += count;
      }
    }
  }
}

void Pass::attend(float* qkv, const Attention& attention, const Pages& pages, long layer, float* out,
                  const Weights* next) {
  // An odd number of double lines keeps the queries' scores in different sets of the cache.
  long stride = (ceil_div(most_slots_, 32) | 1) * 32;
  const AttentionPass pass{&attention, &pages, layer, rows_.data(), rotations(attention), qkv, out, stride};
  long width = (attention.heads + 2 * attention.kv_heads) * attention.head_dim;
  each_row(long(rows_.size()), width, [&](long row, int) { kernels_.store(pass, row); }, next);
  tile_queries(attention);
  auto scratch = workspace_.thread_scratch(kernels_.tile_rows * (stride + 2 * pages.value_dim));
  auto attend_tile = [&](long tile, int thread) { kernels_.attend(pass, tiles_[tile], scratch(thread)); };
  workspace_.pool.run(long(tiles_.size()), attend_tile, upcoming(next));
}

void Pass::block(const Block& block, long layer, float* x, const Pages& pages, const Weights* next) {
  long rows = long(rows_.size());
  float* wide = workspace_.wide.get<float>(rows * std::max(block.qkv.outputs, block.up.outputs));
  float* attended = workspace_.attended.get<float>(rows * block.out.inputs);
  linear(x, rows, block.qkv, block.attention_norm, wide, false, &block.out);
  attend(wide, block.attention, pages, layer, attended, &block.out);
  linear(attended, rows, block.out, {}, x, true, &block.up);
  linear(x, rows, block.up, block.mlp_norm, wide, false, &block.down);
  linear(wide, rows, block.down, {}, x, true, next);
}

}  // namespace forerun
