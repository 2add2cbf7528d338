// The bytes of the cache of keys and values.
//
// A key page is [head_dim][PAGE_SLOTS], so that scores vectorise over slots. In bfloat16 and int8 it is
// [head_dim / 2][PAGE_SLOTS][2], so that one load brings two dimensions. An int8 page ends with a float scale for each
// slot's key, and then one for each slot's value.
//
// A value page is [PAGE_SLOTS][value_dim]. In bfloat16, the elements of each two vectors alternate.
#pragma once
#include "maths.h"

namespace forerun {
namespace {

// One head's keys and values, for one sequence.
template <Storage S> struct HeadCache {
  static constexpr bool SCALED = S == Storage::int8;
  static constexpr long SIZE = SCALED ? 1 : ELEMENT_BYTES<S>, RUN = SCALED || S == Storage::bfloat16 ? 2 : 1;
  static constexpr long ROW_BYTES = PAGE_SLOTS * SIZE, SCALES_BYTES = SCALED ? PAGE_SCALES_BYTES : 0;
  const int64_t* table;
  long dim, key_page_bytes, value_bytes;
  char *keys, *values;

  // `head` counts through the layers.
  HeadCache(const Pages& pages, long head, const int64_t* table) : table(table), dim(pages.head_dim) {
    key_page_bytes = dim * ROW_BYTES + SCALES_BYTES;
    value_bytes = pages.value_dim * SIZE;
    keys = pages.keys + head * pages.pages * key_page_bytes;
    values = pages.values + head * pages.pages * PAGE_SLOTS * value_bytes;
  }
  char* key_page(unsigned long slot) const { return keys + table[slot / PAGE_SLOTS] * key_page_bytes; }
  char* key(unsigned long slot) const { return key_page(slot) + slot % PAGE_SLOTS * RUN * SIZE; }
  char* value(unsigned long slot) const {
    return values + (table[slot / PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS) * value_bytes;
  }
  float* key_scale(unsigned long slot) const { return (float*)(key_page(slot) + dim * ROW_BYTES) + slot % PAGE_SLOTS; }
  float* value_scale(unsigned long slot) const { return key_scale(slot) + PAGE_SLOTS; }
};

template <class Body> INLINE void with_cache_storage(Storage storage, Body body) {
  if (storage == Storage::int8) body(Constant<Storage::int8>{});
  else with_float_storage(storage, body);
}

// Two vectors of a value.
template <Storage S> INLINE Pair load_values(const char* from) {
  if constexpr (S == Storage::bfloat16) return split_bfloat16(from);
  else if constexpr (S == Storage::int8) return {to_floats(widen_bytes(from)), to_floats(widen_bytes(from + LANES))};
  else return {load_as<S>(from), load_as<S>(from + LANES * ELEMENT_BYTES<S>)};
}

// Writes the scale that makes the largest of `x` 127, and returns the factor to round with.
INLINE float choose_scale(const float* x, long count, float* scale) {
  const float largest = largest_magnitude(x, count);
  *scale = largest / 127;
  return largest > 1e-30f ? 127 / largest : 0;
}

template <Storage S> INLINE void store_cached(char* to, Floats x, float factor) {
  if constexpr (S == Storage::int8) store(to, __builtin_convertvector(nearest_ints(x * factor), LaneBytes));
  else store_as<S>(to, x);
}

template <Storage S> void store_head(const HeadCache<S>& cache, long slot, const float* key, const float* value) {
  using C = HeadCache<S>;
  const long dim = cache.dim;
  const float key_factor = C::SCALED ? choose_scale(key, dim, cache.key_scale(slot)) : 1;
  const float value_factor = C::SCALED ? choose_scale(value, dim, cache.value_scale(slot)) : 1;
  char *key_to = cache.key(slot), *value_to = cache.value(slot);
  for (long d = 0; d < dim; d += LANES) {
    char rounded[LANES * C::SIZE];
    store_cached<S>(rounded, load_some(key + d, dim - d), key_factor);
    for (long i = 0; i < min(LANES, dim - d); i += C::RUN)
      memcpy(key_to + (d + i) * C::ROW_BYTES, rounded + i * C::SIZE, C::RUN * C::SIZE);
  }
  for (long d = 0; d * C::SIZE < cache.value_bytes; d += 2 * LANES) {
    Floats first = load_some(value + d, dim - d), second = load_some(value + d + LANES, dim - d - LANES);
    if constexpr (S == Storage::bfloat16) {
      store(value_to + d * C::SIZE, to_bfloat16_bits(first) | to_bfloat16_bits(second) << 16);
    } else {
      store_cached<S>(value_to + d * C::SIZE, first, value_factor);
      store_cached<S>(value_to + (d + LANES) * C::SIZE, second, value_factor);
    }
  }
}

void store_rows(const Pages& pages, long head, const Row* rows, long count, Rows keys, Rows values) {
  with_cache_storage(pages.storage, [&](auto storage) {
    for (long i = 0; i < count; i++) {
      HeadCache<decltype(storage)::value> cache(pages, head, rows[i].table);
      store_head(cache, rows[i].slot, keys.data + i * keys.stride, values.data + i * values.stride);
    }
  });
}

void move_slot(const Pages& pages, long head, long source, long destination) {
  with_cache_storage(pages.storage, [&](auto storage) {
    using C = HeadCache<decltype(storage)::value>;
    const int64_t table[] = {source / PAGE_SLOTS, destination / PAGE_SLOTS};
    const C cache(pages, head, table);
    const long from = source % PAGE_SLOTS, to = PAGE_SLOTS + destination % PAGE_SLOTS;
    char *old_key = cache.key(from), *new_key = cache.key(to);
    for (long d = 0; d < cache.dim; d += C::RUN)
      memmove(new_key + d * C::ROW_BYTES, old_key + d * C::ROW_BYTES, C::RUN * C::SIZE);
    memmove(cache.value(to), cache.value(from), cache.value_bytes);
    if constexpr (C::SCALED)
      *cache.key_scale(to) = *cache.key_scale(from), *cache.value_scale(to) = *cache.value_scale(from);
  });
}

}  // namespace
}  // namespace forerun
