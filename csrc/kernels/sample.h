// Filters, keyed Gumbel noise and the best tokens of a chunk of logits. Every filter is a floor on the logit, so
// nothing is sorted.
#pragma once
#include "maths.h"

namespace forerun {
namespace {

constexpr long WAYS = 4;  // independent chains, which hide an addition's latency

// The hash and the noise of ops/noise.py.
INLINE Bits mix(Bits x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

INLINE Floats uniform(uint64_t key, Ints tokens) {
  Bits bits = mix(mix((Bits)tokens ^ uint32_t(key)) + uint32_t(key >> 32));
  return min((to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
}

// At least gumbel(tail), without a logarithm: that is below -log(tail), and a float's bits lie below its logarithm.
INLINE Floats gumbel_bound(Floats tail) {
  return to_floats((Ints)splat(1) - (Ints)tail) * (0.6932f / (1 << 23)) + 0.01f;
}

INLINE Floats gumbel(Floats tail) {
  Floats rest = 1 - tail, rounding = tail - (1 - rest);  // -log1p(-tail) needs what the subtraction lost
  return -log(rounding / rest - log(rest));
}

// Numbers the floats in order.
INLINE int64_t rank_of(float x) {
  int32_t bits = load<int32_t>(&x);
  return bits < 0 ? -int64_t(bits & 0x7fffffff) : bits;
}
INLINE float with_rank(int64_t rank) {
  uint32_t bits = rank < 0 ? uint32_t(-rank) | 0x80000000 : uint32_t(rank);
  return load<float>(&bits);
}

// The weight of the logits that reach `floor`. Short runs in float32 keep small weights from vanishing.
double mass_from(float floor, const float* logits, const float* weights, long count) {
  constexpr long RUN = 64 * LANES;
  double mass = 0;
  for (long start = 0; start < count; start += RUN) {
    Floats sums[WAYS] = {};
    long i = start, end = min(count, start + RUN);
    for (; i + WAYS * LANES <= end; i += WAYS * LANES) {
      UNROLLED for (long way = 0; way < WAYS; way++) sums[way] +=
          load<Floats>(logits + i + way * LANES) >= floor ? load<Floats>(weights + i + way * LANES) : Floats{};
    }
    for (; i < end; i += LANES)
      sums[0] += load_some(logits + i, end - i, -INFINITE) >= floor ? load<Floats>(weights + i) : Floats{};
    mass += sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return mass;
}

// The highest floor from `low` to `high` that keeps a weight of `needed`, or `low` if none does. Overwrites `weights`.
float highest_floor(const float* logits, float* weights, long count, float low, float high, double needed,
                    float* scratch) {
  // A few halvings of the range leave few logits undecided. Only those are looked at again.
  for (int round = 0; round < 6; round++) {
    float middle = min(max(low / 2 + high / 2, low), high);
    (mass_from(middle, logits, weights, count) >= needed ? low : high) = middle;
  }
  needed -= mass_from(with_rank(rank_of(high) + 1), logits, weights, count);
  long left = 0;
  for (long i = 0; i < count; i += LANES) {
    Floats x = load_some(logits + i, count - i, -INFINITE);
    if (!any((x >= low) & (x <= high))) continue;
    for (long j = i; j < min(count, i + LANES); j++) {
      scratch[left] = logits[j], weights[left] = weights[j];
      left += (logits[j] >= low) & (logits[j] <= high);
    }
  }
  int64_t keeps = rank_of(low), drops = rank_of(high) + 1;
  while (drops - keeps > 1) {
    int64_t middle = keeps + (drops - keeps) / 2;
    (mass_from(with_rank(middle), scratch, weights, left) >= needed ? keeps : drops) = middle;
  }
  return with_rank(keeps);
}

INLINE float coldness_of(const RowSamplingParams& draw) {
  return float(min(1 / draw.temperature, double(LARGEST_FLOAT)));
}

void find_peaks(const Logits& logits) {
  for (long first = 0; first < logits.count; first += PEAK_RUN) {
    Floats largest[WAYS];
    Ints broken = {};
    UNROLLED for (Floats& way : largest) way = splat(-INFINITE);
    auto see = [&](long way, Floats x) INLINED { largest[way] = max(largest[way], x), broken |= x != x; };
    const float* run = logits.data + first;
    if (const long count = logits.count - first; count < PEAK_RUN) {
      for (long i = 0; i < count; i += LANES) see(0, load_some(run + i, count - i, -INFINITE));
    } else {
      for (long i = 0; i < PEAK_RUN; i += WAYS * LANES) {
        UNROLLED for (long way = 0; way < WAYS; way++) see(way, load<Floats>(run + i + way * LANES));
      }
    }
    const float peak = max_of(max(max(largest[0], largest[1]), max(largest[2], largest[3])));
    logits.peaks[first / PEAK_RUN] = any(broken) ? __builtin_nanf("") : peak;
  }
}

Shortlist shortlist(const Logits& logits, const RowSamplingParams& draw, const Bounds& bounds, float* kept) {
  const float coldness = coldness_of(draw);
  const bool weighs = bounds.floor < bounds.shortlisted;
  Shortlist list{0, 0};
  for (long first = 0; first < logits.count; first += PEAK_RUN) {
    if (logits.peaks[first / PEAK_RUN] < bounds.floor) continue;
    Floats others = {};
    for (long i = first, end = min(logits.count, first + PEAK_RUN); i < end; i += LANES) {
      const Floats x = load_some(logits.data + i, end - i, -INFINITE);
      const Ints listed = x >= bounds.shortlisted;
      if (weighs) others += (x >= bounds.floor) & ~listed ? exp((x - bounds.top) * coldness) : Floats{};
      if (!any(listed)) continue;
      for (long j = i; j < min(end, i + LANES); j++)
        kept[list.count] = logits.data[j], list.count += logits.data[j] >= bounds.shortlisted;
    }
    list.other_weight += sum_of(others);
  }
  return list;
}

float filter_floor(const float* logits, const Shortlist& list, float top, const RowSamplingParams& draw,
                   float* scratch) {
  const long count = list.count;
  Floats lowest = splat(top);
  for (long i = 0; i < count; i += LANES) lowest = min(lowest, load_some(logits + i, count - i, top));
  float floor = -max_of(-lowest), *weights = scratch, *undecided = scratch + count + LANES;
  if (draw.top_k > 0 && draw.top_k < count) {
    for (long i = 0; i < count; i += LANES) store(weights + i, splat(1));
    floor = highest_floor(logits, weights, count, floor, top, double(draw.top_k), undecided);
  }
  if (draw.top_p < 1) {
    const float coldness = coldness_of(draw);
    for (long i = 0; i < count; i += LANES)
      store(weights + i, exp((load_some(logits + i, count - i, top) - top) * coldness));
    const double total = mass_from(floor, logits, weights, count) + list.other_weight;
    floor = highest_floor(logits, weights, count, floor, top, max(draw.top_p * total, 1.0), undecided);  // top weighs 1
  }
  return floor;
}

long sample(const Logits& logits, const RowSamplingParams& draw, const Bounds& bounds, long count, Choice* best) {
  const float temperature = float(draw.temperature);
  float to_beat = bounds.score_to_beat;
  long found = 0;
  for (long first = 0; first < logits.count; first += PEAK_RUN) {
    const float peak = logits.peaks[first / PEAK_RUN];
    if (peak < bounds.floor || peak + MOST_NOISE * temperature <= to_beat) continue;
    for (long i = first, end = min(logits.count, first + PEAK_RUN); i < end; i += LANES) {
      Floats scores = load_some(logits.data + i, end - i, -INFINITE);
      const Ints kept = scores >= bounds.floor;
      if (temperature > 0) {
        Floats tail = uniform(draw.key, lane_indices() + int(logits.first + i));
        if (!any(kept & (scores + temperature * gumbel_bound(tail) > to_beat))) continue;
        scores += temperature * gumbel(tail);
      }
      if (!any(kept & (scores > to_beat))) continue;
      for (long lane = 0; lane < LANES; lane++) {
        if (!kept[lane] || !(scores[lane] > to_beat)) continue;
        long place = found < count ? found++ : count - 1;
        for (; place > 0 && best[place - 1].score < scores[lane]; place--) best[place] = best[place - 1];
        best[place] = {int32_t(logits.first + i + lane), scores[lane]};
        if (found == count) to_beat = best[count - 1].score;
      }
    }
  }
  return found;
}

}  // namespace
}  // namespace forerun
