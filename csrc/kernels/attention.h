// Attention over pages. A query's sums run in order of position, whichever slots hold those positions and whichever
// queries share its tile, so a node of a tree gets the bits that plain decoding would give it.
#pragma once
#include "maths.h"

namespace forerun {
namespace {

constexpr long PAGES_AHEAD = 2;

// One head's keys and values, for one sequence.
template <Storage S> struct HeadCache {
  static constexpr long SIZE = ELEMENT_BYTES<S>;
  const int64_t* table;
  long key_page_bytes, value_bytes;
  char *keys, *values;

  HeadCache(const Pages& pages, long layer, long kv_head, const int64_t* table) : table(table) {
    long first_page = (layer * pages.kv_heads + kv_head) * pages.pages;
    key_page_bytes = pages.head_dim * PAGE_SLOTS * SIZE;
    value_bytes = pages.value_dim * SIZE;
    keys = pages.keys + first_page * key_page_bytes;
    values = pages.values + first_page * PAGE_SLOTS * value_bytes;
  }
  char* key(unsigned long slot) const {
    return keys + table[slot / PAGE_SLOTS] * key_page_bytes + slot % PAGE_SLOTS * SIZE;
  }
  char* value(unsigned long slot) const {
    return values + (table[slot / PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS) * value_bytes;
  }
};

template <Storage S>
void store_head(const HeadCache<S>& cache, long slot, const float* key, const float* value, long dim) {
  constexpr long SIZE = ELEMENT_BYTES<S>;
  char *key_to = cache.key(slot), *value_to = cache.value(slot);
  for (long d = 0; d < dim; d += LANES) {
    char rounded[LANES * SIZE];
    store_as<S>(rounded, load_some(key + d, dim - d));
    for (long i = 0; i < min(LANES, dim - d); i++)
      memcpy(key_to + (d + i) * PAGE_SLOTS * SIZE, rounded + i * SIZE, SIZE);
  }
  for (long d = 0; d * SIZE < cache.value_bytes; d += LANES)
    store_as<S>(value_to + d * SIZE, load_some(value + d, dim - d));
}

void store_row(const Pages& pages, long layer, const Row& row, const float* keys, const float* values) {
  with_float_storage(pages.storage, [&](auto storage) {
    for (long head = 0, dim = pages.head_dim; head < pages.kv_heads; head++) {
      HeadCache<decltype(storage)::value> cache(pages, layer, head, row.table);
      store_head(cache, row.slot, keys + head * dim, values + head * dim, dim);
    }
  });
}

// What one query sees: the positions from `begin` to `end`. Those below `prefix` lie in the slot of the same number.
struct View {
  long begin, end, prefix;
  uint64_t mask;

  long end_slot() const { return mask ? prefix + 64 - __builtin_clzll(mask) : prefix; }

  template <class Visit> INLINE void each_guess(Visit visit) const {
    long position = prefix;
    for (uint64_t left = mask; left; left &= left - 1) visit(position++, prefix + __builtin_ctzll(left));
  }
};

// Scores of whole vectors of slots, seen or not. `queries` is [dim][COUNT].
template <Storage S, long COUNT> __attribute__((noinline)) void score(const HeadCache<S>& cache, const float* queries,
                                                                      long dim, long begin, long end, float* scores,
                                                                      long stride) {
  constexpr long SIZE = ELEMENT_BYTES<S>, STEP = 2 * LANES, ROW_BYTES = PAGE_SLOTS * SIZE;
  // Past the last keys, fetch the first values.
  auto page_ahead = [&](long slot) {
    slot = (slot / PAGE_SLOTS + PAGES_AHEAD) * PAGE_SLOTS;
    return slot < end ? cache.key(slot) : cache.value(min(begin + slot - end, end - 1) / PAGE_SLOTS * PAGE_SLOTS);
  };
  for (long slot = begin / STEP * STEP; slot < end; slot += STEP) {
    long other = slot + LANES < end ? slot + LANES : slot;
    const char *first_keys = cache.key(slot), *second_keys = cache.key(other);
    const char *first_ahead = page_ahead(slot), *second_ahead = page_ahead(other);
    Floats first[COUNT] = {}, second[COUNT] = {};
    for (long pair = 0; pair < dim; pair += 2) {
      UNROLLED for (long byte = 0; byte < 2 * ROW_BYTES; byte += CACHE_LINE) {
        __builtin_prefetch(first_ahead + pair * ROW_BYTES + byte);
        if (STEP > PAGE_SLOTS) __builtin_prefetch(second_ahead + pair * ROW_BYTES + byte);
      }
      UNROLLED for (long step = 0; step < 2; step++) {
        long d = pair + step;
        Floats a = load_as<S>(first_keys + d * ROW_BYTES), b = load_as<S>(second_keys + d * ROW_BYTES);
        UNROLLED for (long i = 0; i < COUNT; i++) {
          Floats query = (Floats)broadcast(queries + d * COUNT + i);
          accumulate(first[i], a, query);
          accumulate(second[i], b, query);
        }
      }
    }
    UNROLLED for (long i = 0; i < COUNT; i++) {
      store(scores + i * stride + slot, first[i]);
      store(scores + i * stride + slot + LANES, second[i]);
    }
  }
}

// Turns scores by slot into weights by position, and returns their sum. Position p is summed in lane p % LANES.
float weigh(float* scores, const View& view, const float* sink) {
  view.each_guess([&](long position, long slot) { scores[position] = scores[slot]; });
  long begin = view.begin / LANES * LANES, end = (view.end + LANES - 1) / LANES * LANES;
  auto hide = [&](long start) {
    Ints positions = lane_indices() + int(start), seen = (positions >= int(view.begin)) & (positions < int(view.end));
    store(scores + start, seen ? load<Floats>(scores + start) : splat(-INFINITE));
  };
  hide(begin);
  hide(end - LANES);
  Floats largest = splat(-INFINITE), sums = {};
  for (long i = begin; i < end; i += LANES) largest = max(largest, load<Floats>(scores + i));
  float top = sink ? max(max_of(largest), *sink) : max_of(largest);
  for (long i = begin; i < end; i += LANES) {
    Floats weights = exp(load<Floats>(scores + i) - top);
    store(scores + i, weights);
    sums += weights;
  }
  return sink ? sum_of(sums) + exp(splat(*sink - top))[0] : sum_of(sums);
}

// Adds the values of the slots from `begin` to `end`, which all COUNT queries see. `weights` starts at `begin`.
template <Storage S, long COUNT> __attribute__((noinline)) void gather(const HeadCache<S>& cache, long begin, long end,
                                                                       const float* weights, long stride, float* sums) {
  constexpr long SIZE = ELEMENT_BYTES<S>;
  const long value_bytes = cache.value_bytes, dim = value_bytes / SIZE;
  for (long slot = begin, count; slot < end; slot += count, weights += count) {
    count = min(end, (slot / PAGE_SLOTS + 1) * PAGE_SLOTS) - slot;
    const char* page = cache.value(slot);
    const char* ahead = cache.value(min(slot + PAGES_AHEAD * PAGE_SLOTS, end - 1) / PAGE_SLOTS * PAGE_SLOTS);
    for (long d = 0; d < dim; d += 2 * LANES) {
      Floats first[COUNT], second[COUNT];
      UNROLLED for (long i = 0; i < COUNT; i++) {
        first[i] = load<Floats>(sums + i * dim + d);
        second[i] = load<Floats>(sums + i * dim + d + LANES);
      }
      const char* values = page + d * SIZE;
#pragma GCC unroll 2
      for (long j = 0; j < count; j++, values += value_bytes, ahead += 2 * LANES * SIZE) {
        __builtin_prefetch(ahead);
        Floats a = load_as<S>(values), b = load_as<S>(values + LANES * SIZE);
        UNROLLED for (long i = 0; i < COUNT; i++) {
          Floats weight = (Floats)broadcast(weights + i * stride + j);
          accumulate(first[i], a, weight);
          accumulate(second[i], b, weight);
        }
      }
      UNROLLED for (long i = 0; i < COUNT; i++) {
        store(sums + i * dim + d, first[i]);
        store(sums + i * dim + d + LANES, second[i]);
      }
    }
  }
}

template <Storage S> void attend_tile(const AttentionPass& pass, const QueryTile& tile, float* scratch) {
  const Attention& attention = *pass.attention;
  const long dim = attention.head_dim, value_dim = pass.pages->value_dim, stride = pass.score_stride;
  const long share = attention.heads / attention.kv_heads;
  const HeadCache<S> cache(*pass.pages, pass.layer, tile.kv_head, pass.rows[tile.first / share].table);
  float *sums = scratch, *queries = sums + TILE * value_dim, *scores = queries + TILE * value_dim;

  View views[TILE];
  float *outs[TILE], totals[TILE];
  long begin = INT32_MAX, end = 0, shared_begin = 0, shared_end = INT32_MAX;
  for (long i = 0; i < tile.count; i++) {
    long index = (tile.first + i) / share, head = tile.kv_head * share + (tile.first + i) % share;
    const Row& row = pass.rows[index];
    long seen = row.prefix + __builtin_popcountll(row.mask);
    const View& view = views[i] = {attention.window ? max(0L, seen - attention.window) : 0, seen, row.prefix, row.mask};
    begin = min(begin, view.begin), end = max(end, view.end_slot());
    shared_begin = max(shared_begin, view.begin), shared_end = min(shared_end, view.prefix);
    const float* query = pass.queries.data + index * pass.queries.stride + head * dim;
    for (long d = 0; d < dim; d++) queries[d * tile.count + i] = query[d] * attention.scale;
    outs[i] = pass.out + (index * attention.heads + head) * dim;
  }
  if (shared_begin >= shared_end) shared_begin = shared_end = 0;

  with_count(tile.count,
             [&](auto n) { score<S, decltype(n)::value>(cache, queries, dim, begin, end, scores, stride); });
  memset(sums, 0, tile.count * value_dim * sizeof(float));
  auto gather_alone = [&](long i, long position, long slot, long count) {
    if (count > 0) gather<S, 1>(cache, slot, slot + count, scores + i * stride + position, 0, sums + i * value_dim);
  };
  for (long i = 0; i < tile.count; i++) {
    long head = tile.kv_head * share + (tile.first + i) % share;
    totals[i] = weigh(scores + i * stride, views[i], attention.sinks ? attention.sinks + head : nullptr);
    gather_alone(i, views[i].begin, views[i].begin, shared_begin - views[i].begin);
  }
  with_count(tile.count, [&](auto n) {
    gather<S, decltype(n)::value>(cache, shared_begin, shared_end, scores + shared_begin, stride, sums);
  });
  for (long i = 0; i < tile.count; i++) {
    const View& view = views[i];
    long rest = max(shared_end, view.begin);
    gather_alone(i, rest, rest, view.prefix - rest);
    view.each_guess([&](long position, long slot) { gather_alone(i, position, slot, position >= view.begin); });
    for (long d = 0; d < dim; d += LANES)
      store_some(outs[i] + d, load<Floats>(sums + i * value_dim + d) / totals[i], dim - d);
  }
}

void attend(const AttentionPass& pass, const QueryTile& tile, float* scratch) {
  with_float_storage(pass.pages->storage,
                     [&](auto storage) { attend_tile<decltype(storage)::value>(pass, tile, scratch); });
}

}  // namespace
}  // namespace forerun
