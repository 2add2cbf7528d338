// Fetches a panel's weights before they are read.
#pragma once
#include "simd.h"

namespace forerun {
namespace {

constexpr long PREFETCH_DISTANCE = 3072, FAR_PREFETCH_DISTANCE = 8192;

// Runs ahead of the weights: it moves `step` bytes for each cache line that a tile reads.
struct Prefetcher {
  const char* next;
  long step;

  INLINE void fetch() const {
    __builtin_prefetch(next);
    // A Xeon core has too few fetches in flight into its first level of cache to keep memory busy.
    if (LANES == 16) __builtin_prefetch(next + FAR_PREFETCH_DISTANCE - PREFETCH_DISTANCE, 0, 2);
  }

  INLINE void line() { fetch(), next += step; }

  // Call before reading the index-th run of BYTES.
  template <long BYTES> INLINE void before(long index) {
    if constexpr (BYTES >= CACHE_LINE) {
      UNROLLED for (long i = 0; i < BYTES / CACHE_LINE; i++) line();
    } else if (index % (CACHE_LINE / BYTES) == 0) {
      line();
    }
  }

  // For a few bytes, of which it fetches at most two lines.
  INLINE void part(unsigned long bytes) {
    if (LANES == 16 && bytes > CACHE_LINE) line(), bytes -= CACHE_LINE;
    fetch(), next += step * bytes / CACHE_LINE;
  }

  template <long BYTES> INLINE void lines() {
    UNROLLED for (long i = 0; i < BYTES / CACHE_LINE; i++) line();
    if constexpr (BYTES % CACHE_LINE) part(BYTES % CACHE_LINE);
  }
};

}  // namespace
}  // namespace forerun
