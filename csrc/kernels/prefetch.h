// Fetches a panel's weights before they are read.
#pragma once
#include "simd.h"

namespace forerun {
namespace {

constexpr long FAR_PREFETCH_DISTANCE = 8192;

// Runs ahead of the weights. Where several tiles read one panel, each moves at a fraction of the pace of its reading.
struct Prefetcher {
  static constexpr long FULL_PACE = 1024;
  const char* next;
  long pace;

  // How far to move `next` after reading so many bytes.
  INLINE long stride(unsigned long bytes) const { return (bytes * pace + FULL_PACE - 1) / FULL_PACE; }

  // Fetches the lines that begin from `begin` to `end` bytes past `next`. Both are constants once loops are unrolled.
  INLINE void fetch_within(long begin, long end) const {
    UNROLLED for (long at = (begin + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; at < end; at += CACHE_LINE) {
      __builtin_prefetch(next + at);
      // A Xeon core has too few fetches in flight into its first level of cache to keep memory busy.
      if (LANES == 16) __builtin_prefetch(next + at + FAR_PREFETCH_DISTANCE - PREFETCH_DISTANCE, 0, 2);
    }
  }
};

}  // namespace
}  // namespace forerun
