// The steps that use the paged cache.
#include <algorithm>

#include "pass.h"

namespace forerun {

// Checks the batch against a pool, the first time that it is used.
const Pass::Placed& Pass::place(long storage, long layer, bool sliding) {
  require(storage >= 0 && storage < long(state_.pages.size()), "The state lacks a cache that the program uses.");
  const Pages& pages = state_.pages[storage];
  require(layer >= 0 && layer < pages.layers, "The cache has no such layer.");
  for (const Placed& known : placed_)
    if (known.pages == &pages && known.sliding == sliding) return known;
  need_sequences();
  require(pages.head_dim % 2 == 0, "The width of a head must be even.");
  require(pages.value_dim == padded(kernels_, pages.head_dim), "The cache was made for another instruction set.");

  Placed placed{&pages, sliding, {}, 0};
  long capacity = std::min(batch_.table_width * PAGE_SLOTS, 1L << 30);
  for (long sequence = 0; sequence < batch_.sequences; sequence++) {
    const int64_t* table = (sliding ? batch_.window_table : batch_.page_table) + sequence * batch_.table_width;
    long slots = 0;
    for (long i = batch_.starts[sequence]; i < batch_.starts[sequence + 1]; i++) {
      Row row{table, long(batch_.slots[i]), long(batch_.prefixes[i]), uint64_t(batch_.masks[i])};
      long guesses = row.mask ? 64 - __builtin_clzll(row.mask) : 0;
      require(row.slot >= 0 && row.slot < capacity && row.prefix >= 0 && row.prefix <= capacity - guesses,
              "A row's slot, prefix or mask lies outside its sequence's pages.");
      require(row.prefix + guesses > 0, "A row must see at least one slot.");
      slots = std::max({slots, row.slot + 1, row.prefix + guesses});
      placed.rows.push_back(row);
    }
    for (long page = 0; page < ceil_div(slots, PAGE_SLOTS); page++)
      require(table[page] >= 0 && table[page] < pages.pages, "The page table names a page outside the cache.");
    placed.most_slots = std::max(placed.most_slots, slots);
  }
  return placed_.emplace_back(std::move(placed));
}

void Pass::run(const step::Store& step) {
  const Placed& placed = place(step.storage, step.layer, step.sliding);
  const Pages& pages = *placed.pages;
  require(step.keys.width == pages.kv_heads * pages.head_dim, "The cache was made for other heads.");
  each_row(3 * step.keys.width, [&](long row) {
    kernels_.store(pages, step.layer, placed.rows[row], at(step.keys, row), at(step.values, row));
  });
}

// Head by head, so that a thread's tiles read the same keys one after another.
void Pass::tile_queries(const Attention& attention) {
  tiles_.clear();
  long share = attention.heads / attention.kv_heads;
  for (long kv_head = 0; kv_head < attention.kv_heads; kv_head++) {
    for (long sequence = 0, first = 0; sequence < batch_.sequences; sequence++) {
      long end = batch_.starts[sequence + 1] * share;
      for (long left = ceil_div(end - first, kernels_.tile_rows); left > 0; left--) {
        long count = ceil_div(end - first, left);
        tiles_.push_back({kv_head, first, count});
        first += count;
      }
    }
  }
}

void Pass::run(const step::Attend& step) {
  const Placed& placed = place(step.storage, step.layer, step.window > 0);
  const Pages& pages = *placed.pages;
  require(step.queries.width % (pages.kv_heads * pages.head_dim) == 0,
          "The number of heads must be a multiple of the number of key heads.");
  const long heads = step.queries.width / pages.head_dim;
  require(step.sinks.empty() || long(step.sinks.size()) == heads, "Each head needs one sink.");
  const Attention attention{heads, pages.kv_heads, pages.head_dim, step.scale, step.window, step::optional(step.sinks)};
  // An odd number of double lines keeps the queries' scores in different sets of the cache.
  const long stride = (ceil_div(placed.most_slots, 32) | 1) * 32;
  const AttentionPass pass{&attention,      &pages, step.layer, placed.rows.data(), rows_of(step.queries),
                           at(step.out, 0), stride};
  tile_queries(attention);
  auto scratch = workspace_.thread_scratch(kernels_.tile_rows * (stride + 2 * pages.value_dim));
  share(long(tiles_.size()), [&](long tile, int thread) { kernels_.attend(pass, tiles_[tile], scratch(thread)); });
}

}  // namespace forerun
