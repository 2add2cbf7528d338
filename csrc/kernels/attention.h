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

  long end_slot() const { return mask ? prefix + 64 - __builtin_clzll(mask) : prefix; }

  template <class Visit> INLINE void each_guess(Visit visit) const {
    long position = prefix;
    for (uint64_t left = mask; left; left &= left - 1) visit(position++, prefix + __builtin_ctzll(left));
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
NOINLINE void score(const HeadCache<S>& cache, const Queries& queries, long begin, long end, float* scores,
                    long stride) {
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

// Multiplies each weight by the scale of its int8 value.
void scale_weights(const HeadCache<Storage::int8>& cache, float* weights, const View& view) {
  for (long slot = view.begin / LANES * LANES; slot < view.prefix; slot += LANES) {
    Floats scales = lane_indices() + int(slot) < int(view.prefix) ? load<Floats>(cache.value_scale(slot)) : splat(1);
    store(weights + slot, load<Floats>(weights + slot) * scales);
  }
  view.each_guess([&](long position, long slot) { weights[position] *= *cache.value_scale(slot); });
}

// Adds `count` slots of a page, in PAIRS pairs of vectors of their values. Returns how far it has fetched.
template <Storage S, long COUNT, long PAIRS>
INLINE const char* gather_columns(const char* values, long value_bytes, long count, const float* weights, long stride,
                                  float* sums, const char* ahead) {
  constexpr long SIZE = HeadCache<S>::SIZE, PAIR_BYTES = 2 * LANES * SIZE;
  const long dim = value_bytes / SIZE;
  Floats own[PAIRS][2][COUNT];
  auto each_sum = [&](auto visit) INLINED {
    UNROLLED for (long vector = 0; vector < 2 * PAIRS; vector++) {
      UNROLLED for (long i = 0; i < COUNT; i++) visit(own[vector / 2][vector % 2][i], sums + i * dim + vector * LANES);
    }
  };
  each_sum([](Floats& sum, float* kept) INLINED { sum = load<Floats>(kept); });
#pragma GCC unroll 2
  for (long j = 0; j < count; j++, values += value_bytes, ahead += PAIRS * PAIR_BYTES) {
    UNROLLED for (long byte = 0; byte < PAIRS * PAIR_BYTES; byte += CACHE_LINE) __builtin_prefetch(ahead + byte);
    UNROLLED for (long pair = 0; pair < PAIRS; pair++) {
      const Pair value = load_values<S>(values + pair * PAIR_BYTES);
      UNROLLED for (long i = 0; i < COUNT; i++) {
        Floats weight = (Floats)broadcast(weights + i * stride + j);
        accumulate(own[pair][0][i], value.first, weight);
        accumulate(own[pair][1][i], value.second, weight);
      }
    }
  }
  each_sum([](Floats& sum, float* kept) INLINED { store(kept, sum); });
  return ahead;
}

// Adds the values of the slots from `begin` to `end`, which all COUNT queries see. `weights` starts at `begin`.
template <Storage S, long COUNT>
NOINLINE void gather(const HeadCache<S>& cache, long begin, long end, const float* weights, long stride, float* sums) {
  // Few queries take more of a value at once, so that no sum waits for its last addition.
  constexpr long SIZE = HeadCache<S>::SIZE, PAIRS = COUNT > 2 ? 1 : COUNT == 2 || LANES == 16 ? 2 : 4;
  const long value_bytes = cache.value_bytes, dim = value_bytes / SIZE, distance = slots_ahead(cache);
  for (long slot = begin, count; slot < end; slot += count, weights += count) {
    count = min(end, (slot / PAGE_SLOTS + 1) * PAGE_SLOTS) - slot;
    const char* page = cache.value(slot);
    const char* ahead = cache.value(min(slot + distance, end - 1) / PAGE_SLOTS * PAGE_SLOTS);
    long d = 0;
    if constexpr (PAIRS > 1)
      for (; d + PAIRS * 2 * LANES <= dim; d += PAIRS * 2 * LANES)
        ahead = gather_columns<S, COUNT, PAIRS>(page + d * SIZE, value_bytes, count, weights, stride, sums + d, ahead);
    for (; d < dim; d += 2 * LANES)
      ahead = gather_columns<S, COUNT, 1>(page + d * SIZE, value_bytes, count, weights, stride, sums + d, ahead);
  }
}

template <Storage S> void attend_tile(const AttentionPass& pass, const QueryTile& tile, float* scratch) {
  const Attention& attention = *pass.attention;
  const long dim = attention.head_dim, value_dim = pass.pages->value_dim, stride = pass.score_stride;
  const long share = attention.heads / attention.kv_heads;
  const HeadCache<S> cache(*pass.pages, pass.layer * attention.kv_heads + tile.kv_head,
                           pass.rows[tile.first / share].table);
  float *sums = scratch, *scores = sums + 2 * TILE * value_dim;
  Queries queries{sums + TILE * value_dim, tile.count, {}};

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
    queries.set<S>(i, pass.queries.data + index * pass.queries.stride + head * dim, dim, attention.scale);
    outs[i] = pass.out + (index * attention.heads + head) * dim;
  }
  if (shared_begin >= shared_end) shared_begin = shared_end = 0;

  with_count(tile.count, [&](auto n) { score<S, decltype(n)::value>(cache, queries, begin, end, scores, stride); });
  memset(sums, 0, tile.count * value_dim * sizeof(float));
  auto gather_alone = [&](long i, long position, long slot, long count) {
    if (count > 0) gather<S, 1>(cache, slot, slot + count, scores + i * stride + position, 0, sums + i * value_dim);
  };
  for (long i = 0; i < tile.count; i++) {
    long head = tile.kv_head * share + (tile.first + i) % share;
    totals[i] = weigh(scores + i * stride, views[i], attention.sinks ? attention.sinks + head : nullptr);
    if constexpr (S == Storage::int8) scale_weights(cache, scores + i * stride, views[i]);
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
  with_cache_storage(pass.pages->storage,
                     [&](auto storage) { attend_tile<decltype(storage)::value>(pass, tile, scratch); });
}

}  // namespace
}  // namespace forerun
