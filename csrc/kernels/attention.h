// Attention over pages. A query's sums run in order of position, whichever slots hold those positions and whichever
// queries share its tile, so a node of a tree gets the bits that plain decoding would give it.
#pragma once
#include "head_cache.h"

namespace forerun {
namespace {

constexpr long BYTES_AHEAD = 4096;

// How many slots ahead of those being read to fetch.
template <Storage S> INLINE long slots_ahead(const HeadCache<S>& cache) {
  return max(2L, BYTES_AHEAD / (PAGE_SLOTS * cache.value_bytes)) * PAGE_SLOTS;
}

// What one query sees: the positions from `begin` to `end`. Those below `prefix` lie in the slot of the same number.
struct View {
  long begin, end, prefix;
  uint64_t mask;

  // It may be empty, and then `end` is not above `begin`.
  View within(long span) const { return {max(begin, span * SPAN), min(end, (span + 1) * SPAN), prefix, mask}; }
  long text_end() const { return min(end, prefix); }
  long end_slot() const { return end > prefix ? prefix + 64 - __builtin_clzll(mask) : end; }

  template <class Visit> INLINE void each_guess(Visit visit) const {
    long position = prefix;
    for (uint64_t left = mask; left && position < end; left &= left - 1, position++)
      if (position >= begin) visit(position, prefix + __builtin_ctzll(left));
  }
};

// A tile's queries, [dim][count]. For int8 keys they are pairs of shorts, [dim / 2][count], and have scales.
struct Queries {
  float* data;
  long count;
  float scales[TILE];

  template <Storage S> void set(long i, const float* query, long dim, float scale) {
    if constexpr (S == Storage::int8) {
      const float steps = float(min(long(LARGEST_SHORT), INT32_MAX / (128 * dim)));  // so that no sum overflows
      const float largest = largest_magnitude(query, dim), factor = largest > 1e-30f ? steps / largest : 0;
      scales[i] = largest / steps * scale;
      for (long d = 0; d < dim; d += LANES) {
        const Halves rounded = __builtin_convertvector(nearest_ints(load_some(query + d, dim - d) * factor), Halves);
        for (long k = 0; k < min(LANES, dim - d); k += 2)
          memcpy(data + (d + k) / 2 * count + i, (const char*)&rounded + 2 * k, 4);
      }
    } else {
      for (long d = 0; d < dim; d++) data[d * count + i] = query[d] * scale;
    }
  }
};

// Dimension STEP of a pair, for a vector of slots.
template <Storage S, long STEP> INLINE Floats load_keys(const char* pair) {
  if constexpr (S != Storage::bfloat16) return load_as<S>(pair + STEP * HeadCache<S>::ROW_BYTES);
  else if constexpr (STEP) return (Floats)masked<0xffff0000>(load<Bits>(pair));
  else return (Floats)(load<Bits>(pair) << 16);
}

// Scores of whole vectors of slots, seen or not.
template <Storage S, long COUNT>
NOINLINE void score(const HeadCache<S>& cache, const Queries& queries, long begin, long end, float* scores) {
  using C = HeadCache<S>;
  constexpr long STEP = 2 * LANES, PAIR_BYTES = 2 * C::ROW_BYTES;
  const long ahead = slots_ahead(cache), key_bytes = cache.dim * C::ROW_BYTES;
  // Past the last keys, fetch the first values.
  auto page_ahead = [&](long slot) {
    slot = (slot + ahead) / PAGE_SLOTS * PAGE_SLOTS;
    return slot < end ? cache.key(slot) : cache.value(min(begin + slot - end, end - 1) / PAGE_SLOTS * PAGE_SLOTS);
  };
  for (long slot = begin / STEP * STEP; slot < end; slot += STEP) {
    const long other = slot + LANES < end ? slot + LANES : slot;
    const char *first_keys = cache.key(slot), *second_keys = cache.key(other);
    const char *first_ahead = page_ahead(slot), *second_ahead = page_ahead(other);
    auto fetch_both = [&](long byte) INLINED {
      __builtin_prefetch(first_ahead + byte);
      if (STEP > PAGE_SLOTS) __builtin_prefetch(second_ahead + byte);
    };
    Floats first[COUNT] = {}, second[COUNT] = {};
    Ints first_integers[COUNT] = {}, second_integers[COUNT] = {};
    const float* query = queries.data;
    for (long at = 0; at < key_bytes; at += PAIR_BYTES) {
      UNROLLED for (long byte = 0; byte < PAIR_BYTES; byte += CACHE_LINE) fetch_both(at + byte);
      if constexpr (C::SCALED) {
        Shorts a = widen(load<BytePairs>(first_keys + at)), b = widen(load<BytePairs>(second_keys + at));
        UNROLLED for (long i = 0; i < COUNT; i++) {
          Shorts pair = (Shorts)broadcast(query++);
          accumulate(first_integers[i], dot_shorts(a, pair));
          accumulate(second_integers[i], dot_shorts(b, pair));
        }
      } else {
        repeat<2>([&](auto step) INLINED {
          Floats a = load_keys<S, step.value>(first_keys + at), b = load_keys<S, step.value>(second_keys + at);
          UNROLLED for (long i = 0; i < COUNT; i++) {
            Floats one = (Floats)broadcast(query++);
            accumulate(first[i], a, one);
            accumulate(second[i], b, one);
          }
        });
      }
    }
    if constexpr (C::SCALED) {
      UNROLLED for (long byte = 0; byte < C::SCALES_BYTES; byte += CACHE_LINE) fetch_both(key_bytes + byte);
      const Floats a = load<Floats>(cache.key_scale(slot)), b = load<Floats>(cache.key_scale(other));
      UNROLLED for (long i = 0; i < COUNT; i++) {
        first[i] = to_floats(first_integers[i]) * a * queries.scales[i];
        second[i] = to_floats(second_integers[i]) * b * queries.scales[i];
      }
    }
    UNROLLED for (long i = 0; i < COUNT; i++) {
      store(scores + i * SCORE_STRIDE + slot, first[i]);
      store(scores + i * SCORE_STRIDE + slot + LANES, second[i]);
    }
  }
}

// What a span leaves of one query, after its weighted values. The weight of `top` is 1.
struct SpanWeights {
  float top, total;
};

// Turns scores by slot into weights by position. Position p is summed in lane p % LANES.
SpanWeights weigh(float* scores, const View& view) {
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
  const float top = max_of(largest);
  for (long i = begin; i < end; i += LANES) {
    Floats weights = exp(load<Floats>(scores + i) - top);
    store(scores + i, weights);
    sums += weights;
  }
  return {top, sum_of(sums)};
}

// Multiplies each weight by the scale of its int8 value.
void scale_weights(const HeadCache<Storage::int8>& cache, float* weights, const View& view) {
  for (long slot = view.begin / LANES * LANES; slot < view.text_end(); slot += LANES) {
    Floats scales = lane_indices() + int(slot) < int(view.prefix) ? load<Floats>(cache.value_scale(slot)) : splat(1);
    store(weights + slot, load<Floats>(weights + slot) * scales);
  }
  view.each_guess([&](long position, long slot) { weights[position] *= *cache.value_scale(slot); });
}

// Adds `count` slots of a page, in PAIRS pairs of vectors of their values. Returns how far it has fetched.
template <Storage S, long COUNT, long PAIRS>
INLINE const char* gather_columns(const char* values, long value_bytes, long count, const float* weights,
                                  float* sums, const char* ahead) {
  constexpr long SIZE = HeadCache<S>::SIZE, PAIR_BYTES = 2 * LANES * SIZE;
  const long stride = value_bytes / SIZE + SPAN_EXTRA_FLOATS;
  Floats own[PAIRS][2][COUNT];
  auto each_sum = [&](auto visit) INLINED {
    UNROLLED for (long vector = 0; vector < 2 * PAIRS; vector++) {
      UNROLLED for (long i = 0; i < COUNT; i++)
          visit(own[vector / 2][vector % 2][i], sums + i * stride + vector * LANES);
    }
  };
  each_sum([](Floats& sum, float* kept) INLINED { sum = load<Floats>(kept); });
#pragma GCC unroll 2
  for (long j = 0; j < count; j++, values += value_bytes, ahead += PAIRS * PAIR_BYTES) {
    UNROLLED for (long byte = 0; byte < PAIRS * PAIR_BYTES; byte += CACHE_LINE) __builtin_prefetch(ahead + byte);
    UNROLLED for (long pair = 0; pair < PAIRS; pair++) {
      const Pair value = load_values<S>(values + pair * PAIR_BYTES);
      UNROLLED for (long i = 0; i < COUNT; i++) {
        Floats weight = (Floats)broadcast(weights + i * SCORE_STRIDE + j);
        accumulate(own[pair][0][i], value.first, weight);
        accumulate(own[pair][1][i], value.second, weight);
      }
    }
  }
  each_sum([](Floats& sum, float* kept) INLINED { store(kept, sum); });
  return ahead;
}

// Adds the values of the slots from `begin` to `end`, which all COUNT queries see. `weights` starts at `begin`.
// If keys will be read from `end` on, `keys_end` is where they stop.
template <Storage S, long COUNT> NOINLINE void gather(const HeadCache<S>& cache, long begin, long end, long keys_end,
                                                      const float* weights, float* sums) {
  // Few queries take more of a value at once, so that no sum waits for its last addition.
  constexpr long SIZE = HeadCache<S>::SIZE, PAIRS = COUNT > 2 ? 1 : COUNT == 2 || LANES == 16 ? 2 : 4;
  const long value_bytes = cache.value_bytes, dim = value_bytes / SIZE, distance = slots_ahead(cache);
  for (long slot = begin, count; slot < end; slot += count, weights += count) {
    count = min(end, (slot / PAGE_SLOTS + 1) * PAGE_SLOTS) - slot;
    const char* page = cache.value(slot);
    const long wanted = min(slot + distance, max(end, keys_end) - 1) / PAGE_SLOTS * PAGE_SLOTS;
    const char* ahead = wanted < end ? cache.value(wanted) : cache.key(wanted);
    long d = 0;
    if constexpr (PAIRS > 1)
      for (; d + PAIRS * 2 * LANES <= dim; d += PAIRS * 2 * LANES)
        ahead = gather_columns<S, COUNT, PAIRS>(page + d * SIZE, value_bytes, count, weights, sums + d, ahead);
    for (; d < dim; d += 2 * LANES)
      ahead = gather_columns<S, COUNT, 1>(page + d * SIZE, value_bytes, count, weights, sums + d, ahead);
  }
}

// The row and the head of a tile's query.
struct QueryPlace {
  long row, head;

  QueryPlace(const Attention& attention, const QueryTile& tile, long query) {
    const long share = attention.heads / attention.kv_heads;
    row = (tile.first + query) / share, head = tile.kv_head * share + (tile.first + query) % share;
  }
};

// One span for a tile. `scores` has room from the span's first position.
template <Storage S> void attend_span(const HeadCache<S>& cache, const Queries& queries, const View* whole_views,
                                      long span, long stride, float* sums, float* scores) {
  scores -= span * SPAN;
  View views[TILE];
  long begin = INT32_MAX, end = 0, shared_begin = 0, shared_end = INT32_MAX, keys_end = 0;
  for (long i = 0; i < queries.count; i++) {
    const View& view = views[i] = whole_views[i].within(span);
    if (view.begin < view.end) begin = min(begin, view.begin), end = max(end, view.end_slot());
    shared_begin = max(shared_begin, view.begin), shared_end = min(shared_end, view.text_end());
    keys_end = max(keys_end, whole_views[i].end);
  }
  if (shared_begin >= shared_end) shared_begin = shared_end = 0;

  memset(sums, 0, queries.count * stride * sizeof(float));
  if (begin >= end) return;
  with_count(queries.count, [&](auto n) { score<S, n.value>(cache, queries, begin, end, scores); });
  auto gather_alone = [&](long i, long position, long slot, long count) {
    if (count > 0) gather<S, 1>(cache, slot, slot + count, 0, scores + i * SCORE_STRIDE + position, sums + i * stride);
  };
  for (long i = 0; i < queries.count; i++) {
    if (views[i].begin >= views[i].end) continue;
    store(sums + (i + 1) * stride - SPAN_EXTRA_FLOATS, weigh(scores + i * SCORE_STRIDE, views[i]));
    if constexpr (S == Storage::int8) scale_weights(cache, scores + i * SCORE_STRIDE, views[i]);
    gather_alone(i, views[i].begin, views[i].begin, shared_begin - views[i].begin);
  }
  with_count(queries.count, [&](auto n) {
    gather<S, n.value>(cache, shared_begin, shared_end, keys_end, scores + shared_begin, sums);
  });
  for (long i = 0; i < queries.count; i++) {
    const long rest = max(shared_end, views[i].begin);
    gather_alone(i, rest, rest, views[i].text_end() - rest);
    views[i].each_guess([&](long position, long slot) { gather_alone(i, position, slot, 1); });
  }
}

void attend(const AttentionPass& pass, const QueryTile& tile, long first_span, long end_span, float* sums,
            float* scratch) {
  const Attention& attention = *pass.attention;
  const long dim = attention.head_dim, stride = pass.pages->value_dim + SPAN_EXTRA_FLOATS;
  with_cache_storage(pass.pages->storage, [&](auto storage) {
    constexpr Storage S = storage.value;
    const HeadCache<S> cache(*pass.pages, pass.layer * attention.kv_heads + tile.kv_head,
                             pass.rows[QueryPlace(attention, tile, 0).row].table);
    Queries queries{scratch + TILE * SCORE_STRIDE, tile.count, {}};
    View views[TILE];
    for (long i = 0; i < tile.count; i++) {
      const QueryPlace place(attention, tile, i);
      const Row& row = pass.rows[place.row];
      const long seen = row.prefix + __builtin_popcountll(row.mask);
      views[i] = {attention.window ? max(0L, seen - attention.window) : 0, seen, row.prefix, row.mask};
      queries.set<S>(i, pass.queries.data + place.row * pass.queries.stride + place.head * dim, dim, attention.scale);
    }
    for (long span = first_span; span < end_span; span++, sums += tile.count * stride)
      attend_span(cache, queries, views, span, stride, sums, scratch);
  });
}

void merge_spans(const AttentionPass& pass, const QueryTile& tile, long query, long spans, float* sums) {
  const Attention& attention = *pass.attention;
  const QueryPlace place(attention, tile, query);
  const long dim = attention.head_dim, value_dim = pass.pages->value_dim;
  const long stride = tile.count * (value_dim + SPAN_EXTRA_FLOATS);
  sums += query * (value_dim + SPAN_EXTRA_FLOATS);
  auto weights_of = [&](long span) INLINED { return load<SpanWeights>(sums + span * stride + value_dim); };

  // A span that the query does not see has no weight, and is left out.
  float top = attention.sinks ? attention.sinks[place.head] : -INFINITE;
  for (long span = 0; span < spans; span++)
    if (weights_of(span).total != 0) top = max(top, weights_of(span).top);
  float total = attention.sinks ? exp(splat(attention.sinks[place.head] - top))[0] : 0, *merged = nullptr;
  for (long span = 0; span < spans; span++) {
    const SpanWeights own = weights_of(span);
    if (own.total == 0) continue;
    const Floats factor = own.top == top ? splat(1) : exp(splat(own.top - top));
    float* values = sums + span * stride;
    for (long d = 0; d < value_dim; d += LANES) {
      if (merged) store(merged + d, mul_add(load<Floats>(values + d), factor, load<Floats>(merged + d)));
      else store(values + d, load<Floats>(values + d) * factor);
    }
    total += own.total * factor[0];
    if (!merged) merged = values;
  }
  float* out = pass.out + (place.row * attention.heads + place.head) * dim;
  for (long d = 0; d < dim; d += LANES) store_some(out + d, load<Floats>(merged + d) / total, dim - d);
}

}  // namespace
}  // namespace forerun
