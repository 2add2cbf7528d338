// The gated delta rule and Mamba-2, for one head. Columns of the state do not mix, so it is taken a strip at a time,
// which stays in the first level of cache between the reading of a key and the update.
#pragma once
#include "elementwise.h"

namespace forerun {
namespace {

constexpr long STRIP = 2 * LANES;

// Text, a guess and a commit all update the state with this, so that they give the same bits.
INLINE Floats updated(const float* state, float decay, float key, Floats update) {
  return mul_add(splat(key), update, load<Floats>(state) * decay);
}

// Updates a strip of the state, and adds what the query reads there to `result`.
INLINE void update_and_read(long dim, const float* from, float* to, float decay, const float* key, const float* query,
                            const Floats* update, Floats* result) {
  for (long i = 0; i < dim; i++) {
    UNROLLED for (long half = 0; half < 2; half++) {
      Floats state = updated(from + i * STRIP + half * LANES, decay, key[i], update[half]);
      store(to + i * STRIP + half * LANES, state);
      result[half] = mul_add(splat(query[i]), state, result[half]);
    }
  }
}

void to_unit_length(const float* from, float* to, long count, float gain) {
  float scale = gain / __builtin_sqrtf(dot(from, from, count) + 1e-6f);
  for (long i = 0; i < count; i++) to[i] = from[i] * scale;
}

void recur(const DeltaHead& head, const DeltaInput& input, const float* from, float* to, float* record, float* out,
           float* query) {
  const long dim = head.key_dim;
  const float decay = input.decay;
  float *key = record, *updates = record + dim;
  to_unit_length(input.key, key, dim, 1);
  to_unit_length(input.query, query, dim, 1 / __builtin_sqrtf(float(dim)));
  updates[head.padded_dim] = decay;
  for (long column = 0; column < head.padded_dim; column += STRIP, from += dim * STRIP, to += dim * STRIP) {
    Floats recalled[2] = {}, update[2], result[2] = {};
    for (long i = 0; i < dim; i++) {
      UNROLLED for (long half = 0; half < 2; half++)
          recalled[half] = mul_add(splat(key[i]), load<Floats>(from + i * STRIP + half * LANES), recalled[half]);
    }
    UNROLLED for (long half = 0; half < 2; half++) {
      long at = column + half * LANES;
      update[half] = input.beta * (load_some(input.value + at, head.value_dim - at) - recalled[half] * decay);
      store(updates + at, update[half]);
    }
    update_and_read(dim, from, to, decay, key, query, update, result);
    UNROLLED for (long half = 0; half < 2; half++)
        store_some(out + column + half * LANES, result[half], head.value_dim - column - half * LANES);
  }
}

void scan(const DeltaHead& head, const ScanInput& input, const float* from, float* to, float* record, float* out) {
  const long dim = head.key_dim;
  float* updates = record + dim;
  for (long i = 0; i < dim; i++) record[i] = input.key[i];
  updates[head.padded_dim] = input.decay;
  for (long column = 0; column < head.padded_dim; column += STRIP, from += dim * STRIP, to += dim * STRIP) {
    Floats update[2], result[2];
    UNROLLED for (long half = 0; half < 2; half++) {
      const long at = column + half * LANES;
      const Floats value = load_some(input.value + at, head.value_dim - at);
      update[half] = input.step * value, result[half] = input.skip * value;
      store(updates + at, update[half]);
    }
    update_and_read(dim, from, to, input.decay, input.key, input.query, update, result);
    UNROLLED for (long half = 0; half < 2; half++)
        store_some(out + column + half * LANES, result[half], head.value_dim - column - half * LANES);
  }
}

void apply(const DeltaHead& head, const float* record, const float* from, float* to) {
  const float *key = record, *updates = record + head.key_dim, decay = updates[head.padded_dim];
  for (long column = 0; column < head.padded_dim; column += STRIP) {
    Floats first = load<Floats>(updates + column), second = load<Floats>(updates + column + LANES);
    for (long i = 0; i < head.key_dim; i++, from += STRIP, to += STRIP) {
      store(to, updated(from, decay, key[i], first));
      store(to + LANES, updated(from + LANES, decay, key[i], second));
    }
  }
}

}  // namespace
}  // namespace forerun
