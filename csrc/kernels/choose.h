// Filters, keyed Gumbel noise and the best tokens of one row. Every filter is a floor on the logit, so nothing is
// sorted.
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

// The lowest logit that the filters keep. It is finite.
float filter_floor(const float* logits, long count, float top, const Draw& draw, float* scratch) {
  float floor = -LARGEST_FLOAT;
  if (draw.temperature == 0) return floor;
  if (draw.min_p > 0) {
    double exact = max(top + draw.temperature * __builtin_log(draw.min_p), double(floor));
    floor = float(exact) < exact ? with_rank(rank_of(float(exact)) + 1) : float(exact);
  }
  bool by_count = draw.top_k > 0 && draw.top_k < count;
  if (!by_count && draw.top_p >= 1) return floor;

  Floats lowest = splat(top);
  for (long i = 0; i < count; i += LANES) {
    Floats x = load_some(logits + i, count - i, top);
    lowest = min(lowest, x >= floor ? x : splat(top));
  }
  floor = -max_of(-lowest);
  float *weights = scratch, *undecided = scratch + count + LANES;
  if (by_count) {
    for (long i = 0; i < count; i += LANES) store(weights + i, splat(1));
    floor = highest_floor(logits, weights, count, floor, top, double(draw.top_k), undecided);
  }
  if (draw.top_p < 1) {
    float coldness = float(min(1 / draw.temperature, double(LARGEST_FLOAT)));
    for (long i = 0; i < count; i += LANES)
      store(weights + i, exp((load_some(logits + i, count - i, top) - top) * coldness));
    double needed = max(draw.top_p * mass_from(floor, logits, weights, count), 1.0);  // the best token weighs 1
    floor = highest_floor(logits, weights, count, floor, top, needed, undecided);
  }
  return floor;
}

// The largest logit, or NaN if there is one.
float top_logit(const float* logits, long count) {
  Floats largest[WAYS];
  Ints broken = {};
  UNROLLED for (Floats& way : largest) way = splat(-INFINITE);
  for (long start = 0; start < count; start += WAYS * LANES) {
    UNROLLED for (long way = 0; way < WAYS; way++) {
      long i = start + way * LANES;
      Floats x = load_some(logits + i, count - i, -INFINITE);
      largest[way] = max(largest[way], x);
      broken |= x != x;
    }
  }
  return any(broken) ? __builtin_nanf("") : max_of(max(max(largest[0], largest[1]), max(largest[2], largest[3])));
}

long choose(const float* logits, long vocabulary, const Draw& draw, long count, Choice* best, float* scratch) {
  float top = top_logit(logits, vocabulary);
  if (!(top > -INFINITE && top < INFINITE)) return 0;
  float floor = filter_floor(logits, vocabulary, top, draw, scratch), temperature = float(draw.temperature);
  float to_beat = -INFINITE;
  long found = 0;
  for (long i = 0; i < vocabulary; i += LANES) {
    Floats scores = load_some(logits + i, vocabulary - i, -INFINITE);
    Ints kept = scores >= floor;
    if (temperature > 0) {
      Floats tail = uniform(draw.key, lane_indices() + int(i));
      if (!any(kept & (scores + temperature * gumbel_bound(tail) > to_beat))) continue;
      scores += temperature * gumbel(tail);
    }
    if (!any(kept & (scores > to_beat))) continue;
    for (long lane = 0; lane < LANES; lane++) {
      if (!kept[lane] || !(scores[lane] > to_beat)) continue;
      long place = found < count ? found++ : count - 1;
      for (; place > 0 && best[place - 1].score < scores[lane]; place--) best[place] = best[place - 1];
      best[place] = {int32_t(i + lane), scores[lane]};
      if (found == count) to_beat = best[count - 1].score;
    }
  }
  return found;
}

}  // namespace
}  // namespace forerun
