// The keyed Gumbel noise of ops/noise.py, which the target adds to its logits above temperature 0.
#pragma once
#include <cmath>

#include "candidate.h"

namespace forerun {

// That of one position. It is known before the target's pass.
struct Noise {
  double temperature = 0;
  uint64_t key = 0;

  double gumbel(Token token) const {
    const uint32_t bits = mix(mix(uint32_t(token) ^ uint32_t(key)) + uint32_t(key >> 32));
    return -std::log(-std::log1p(-((bits >> 1) + 0.5) / (1u << 31)));
  }

 private:
  static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }
};

}  // namespace forerun
