// The steps that use the paged cache.
#include <algorithm>

#include "pass.h"

namespace forerun {
namespace {

// With fewer tiles than this for each thread, each span of a tile is an item of its own, if their sums fit.
constexpr long TILES_FOR_A_THREAD = 4, MOST_SPAN_FLOATS = 16 << 20;
constexpr long ROWS_STORED_AT_ONCE = 32;
constexpr long STORING_WORK = 12;  // storing a float of a key and of a value takes as long as reading so many bytes

long span_floats(const AttentionPass& pass, const QueryTile& tile) {
  return tile.count * (pass.pages->value_dim + SPAN_EXTRA_FLOATS);
}

}  // namespace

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

  Placed placed{&pages, sliding, {}};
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
  }
  return placed_.emplace_back(std::move(placed));
}

void Pass::run(const step::Store& step) {
  const Placed& placed = place(step.storage, step.layer, step.sliding);
  const Pages& pages = *placed.pages;
  require(step.keys.width == pages.kv_heads * pages.head_dim, "The cache was made for other heads.");
  // Divided by head, since neighbouring rows' keys share their cache lines, and the same thread then reads them.
  const long runs = ceil_div(batch_.rows, ROWS_STORED_AT_ONCE);
  share({pages.kv_heads * runs, batch_.rows * step.keys.width * STORING_WORK}, [&](long item, int) {
    const long head = item / runs, first = item % runs * ROWS_STORED_AT_ONCE;
    auto own = [&](auto columns) { return Rows{at(columns, first) + head * pages.head_dim, rows_of(columns).stride}; };
    kernels_.store(pages, step.layer * pages.kv_heads + head, &placed.rows[first],
                   std::min(ROWS_STORED_AT_ONCE, batch_.rows - first), own(step.keys), own(step.values));
  });
}

// Head by head, so that a thread's tiles read the same keys one after another.
void Pass::tile_queries(const Attention& attention, const Placed& placed) {
  tiles_.clear();
  const long share = attention.heads / attention.kv_heads;
  for (long sequence = 0, first = 0; sequence < batch_.sequences; sequence++) {
    const long end = batch_.starts[sequence + 1] * share;
    for (long left = ceil_div(end - first, kernels_.tile_rows); left > 0; left--) {
      const long count = ceil_div(end - first, left);
      long least_seen = INT32_MAX, most_seen = 0;
      for (long index = first / share; index <= (first + count - 1) / share; index++) {
        const long seen = placed.rows[index].prefix + __builtin_popcountll(placed.rows[index].mask);
        least_seen = std::min(least_seen, seen), most_seen = std::max(most_seen, seen);
      }
      const long begin = attention.window ? std::max(0L, least_seen - attention.window) : 0;
      tiles_.push_back({{0, first, count}, begin / SPAN, ceil_div(most_seen, SPAN), 0});
      first += count;
    }
  }
  const size_t for_each_head = tiles_.size();
  for (size_t i = 0; i < (attention.kv_heads - 1) * for_each_head; i++) {
    tiles_.push_back(tiles_[i]);
    tiles_.back().tile.kv_head++;
  }
}

void Pass::run(const step::Attend& step) {
  const Placed& placed = place(step.storage, step.layer, step.window > 0);
  const Pages& pages = *placed.pages;
  require(step.queries.width % (pages.kv_heads * pages.head_dim) == 0,
          "The number of heads must be a multiple of the number of key heads.");
  const long heads = step.queries.width / pages.head_dim;
  require(step.sinks.empty() || long(step.sinks.size()) == heads, "Each head needs one sink.");
  const long window = step.last ? step.last : step.window;
  const Attention attention{heads, pages.kv_heads, pages.head_dim, step.scale, window, step::optional(step.sinks)};
  const AttentionPass pass{&attention, &pages, step.layer, placed.rows.data(), rows_of(step.queries), at(step.out, 0)};
  if (step.selection.width && attend_to_selection(step, pass)) return;
  tile_queries(attention, placed);
  long spans = 0, floats = 0, most_floats = 0;
  for (TileSpans& each : tiles_) {
    const long own_spans = each.end_span - each.first_span, own_floats = own_spans * span_floats(pass, each.tile);
    each.first_float = floats;
    spans += own_spans, floats += own_floats, most_floats = std::max(most_floats, own_floats);
  }
  const long tiles = long(tiles_.size()), bytes = spans * SPAN * pages.head_dim * 4;  // keys and values of 16 bits
  if (spans > tiles && tiles < TILES_FOR_A_THREAD * workspace_.pool.threads() && floats <= MOST_SPAN_FLOATS)
    return attend_by_span(pass, floats, bytes);
  auto scratch = workspace_.thread_scratch(most_floats + kernels_.tile_rows * (SCORE_STRIDE + pages.value_dim));
  share({tiles, bytes}, [&](long item, int thread) {
    const auto& [tile, first_span, end_span, _] = tiles_[item];
    float* sums = scratch(thread);
    kernels_.attend(pass, tile, first_span, end_span, sums, sums + most_floats);
    for (long query = 0; query < tile.count; query++)
      kernels_.merge_spans(pass, tile, query, end_span - first_span, sums);
  });
}

// One job sums each span of each tile, and a second merges the spans of each query.
void Pass::attend_by_span(const AttentionPass& pass, long floats, long bytes) {
  float* sums = workspace_.span_sums.get<float>(floats);
  auto scratch = workspace_.thread_scratch(kernels_.tile_rows * (SCORE_STRIDE + pass.pages->value_dim));
  tile_items_.clear();
  for (const TileSpans& each : tiles_)
    for (long span = each.first_span; span < each.end_span; span++) tile_items_.emplace_back(&each, span);
  share({long(tile_items_.size()), bytes}, [&](long item, int thread) {
    const auto [each, span] = tile_items_[item];
    float* own = sums + each->first_float + (span - each->first_span) * span_floats(pass, each->tile);
    kernels_.attend(pass, each->tile, span, span + 1, own, scratch(thread));
  });
  tile_items_.clear();
  for (const TileSpans& each : tiles_)
    for (long query = 0; query < each.tile.count; query++) tile_items_.emplace_back(&each, query);
  share({long(tile_items_.size()), floats * long(sizeof(float))}, [&](long item, int) {
    const auto [each, query] = tile_items_[item];
    kernels_.merge_spans(pass, each->tile, query, each->end_span - each->first_span, sums + each->first_float);
  });
}

}  // namespace forerun
