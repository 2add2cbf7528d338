// Scores groups of positions for an indexer, and copies the chosen ones together for attention.
#pragma once
#include "attention.h"

namespace forerun {
namespace {

void score_groups(const AttentionPass& pass, long row, long group, long span, float* totals, float* scratch) {
  const long heads = pass.attention->heads, dim = pass.attention->head_dim;
  const Row& own = pass.rows[row];
  const View view = View{0, own.prefix + __builtin_popcountll(own.mask), own.prefix, own.mask}.within(span);
  with_cache_storage(pass.pages->storage, [&](auto storage) {
    constexpr Storage S = storage.value;
    const HeadCache<S> cache(*pass.pages, pass.layer, own.table);
    for (long first = 0; first < heads; first += TILE) {
      Queries queries{scratch + TILE * SCORE_STRIDE, min(TILE, heads - first), {}};
      for (long i = 0; i < queries.count; i++)
        queries.set<S>(i, pass.queries.data + row * pass.queries.stride + (first + i) * dim, dim, 1);
      float* scores = scratch - span * SPAN;
      with_count(queries.count,
                 [&](auto n) { score<S, n.value>(cache, queries, view.begin, view.end_slot(), scores); });
      for (long i = 0; i < queries.count; i++, scores += SCORE_STRIDE) {
        view.each_guess([&](long position, long slot) { scores[position] = scores[slot]; });
        for (long number = view.begin / group; number < view.end / group; number++)
          totals[number] = (first + i ? totals[number] : 0.f) + max(0.f, scores[(number + 1) * group - 1]);
      }
    }
  });
}

// For a few bytes, a call of memcpy takes several times as long.
INLINE void copy_few(char* to, const char* from, long bytes) {
  long at = 0;
  for (; at + 16 <= bytes; at += 16) __builtin_memcpy(to + at, from + at, 16);
  for (; at < bytes; at += 2) __builtin_memcpy(to + at, from + at, 2);
}

void copy_slots(const Pages& pages, long head, const int64_t* table, const long* slots, long count, const Pages& copy,
                const int64_t* copy_table) {
  with_cache_storage(pages.storage, [&](auto storage) {
    using C = HeadCache<decltype(storage)::value>;
    const C from(pages, head, table), to(copy, 0, copy_table);
    for (long i = 0, run; i < count; i += run) {
      const long slot = slots[i], most = min(count - i, PAGE_SLOTS - max(i % PAGE_SLOTS, slot % PAGE_SLOTS));
      for (run = 1; run < most && slots[i + run] == slot + run;) run++;
      const char* old_key = from.key(slot);
      char* new_key = to.key(i);
      for (long d = 0; d < from.dim; d += C::RUN)
        copy_few(new_key + d * C::ROW_BYTES, old_key + d * C::ROW_BYTES, run * C::RUN * C::SIZE);
      memcpy(to.value(i), from.value(slot), run * from.value_bytes);
      if constexpr (C::SCALED) {
        memcpy(to.key_scale(i), from.key_scale(slot), run * sizeof(float));
        memcpy(to.value_scale(i), from.value_scale(slot), run * sizeof(float));
      }
    }
  });
}

}  // namespace
}  // namespace forerun
