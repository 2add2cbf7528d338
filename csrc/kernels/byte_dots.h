// What the products of bytes ask of an instruction set:
//   ByteSums, add_bytes       running sums of products of bytes, four to a 32-bit lane; but see neon_dots.h
//   times_multiple            those as one float for each lane, times a ByteGroup's scale in Layout::groups
//   ScaledSums, add_scaled    running sums of those times an `integer_scale`, which takes one of a lane's two shorts
//   look_up                   replaces each byte, from 0 to 15, with that entry of a table
#pragma once
#include "maths.h"

namespace forerun {
namespace {

#if defined(FORERUN_AVX512)
INLINE Bits shuffle_bytes(Bits x, Bits places) { return (Bits)_mm512_shuffle_epi8((__m512i)x, (__m512i)places); }
INLINE Bits in_each_quarter(const void* from) { return (Bits)_mm512_broadcast_i32x4(load<__m128i>(from)); }
#elif defined(FORERUN_AVX2)
INLINE Bits shuffle_bytes(Bits x, Bits places) { return (Bits)_mm256_shuffle_epi8((__m256i)x, (__m256i)places); }
INLINE Bits in_each_quarter(const void* from) { return (Bits)_mm256_broadcastsi128_si256(load<__m128i>(from)); }
#elif defined(FORERUN_NEON)
INLINE Bits shuffle_bytes(Bits x, Bits places) { return (Bits)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)places); }
INLINE Bits in_each_quarter(const void* from) { return load<Bits>(from); }
#endif

#if defined(FORERUN_GENERIC)
NOINLINE Bits look_up(const uint8_t* table, Bits codes) {
  uint8_t bytes[VECTOR_BYTES];
  store(bytes, codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Bits>(bytes);
}
#else
INLINE Bits look_up(const uint8_t* table, Bits codes) { return shuffle_bytes(in_each_quarter(table), codes); }
#endif

#if defined(FORERUN_VNNI) || defined(FORERUN_NEON_DOT)

using ByteSums = Ints;
using ScaledSums = Floats;  // a product of 32-bit integers takes longer than converting them

#if defined(FORERUN_VNNI)
template <bool FRESH> INLINE void add_bytes(Ints& sum, Bits a, Ints b) {
  if constexpr (FRESH) sum = Ints{};
#if defined(FORERUN_EMULATED)
  for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(a >> shift & 255) * ((Ints)((Bits)b << (24 - shift)) >> 24);
#else
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}
#endif
INLINE Floats times_multiple(Ints sums, Ints multiple) { return to_floats(sums) * (Floats)multiple; }
template <int HALF> INLINE Floats integer_scale(Shorts both) {
  return to_floats((Ints)((Bits)both << (HALF ? 0 : 16)) >> 16);
}
INLINE Floats add_scaled(Floats total, Ints sums, Floats scale) { return mul_add(to_floats(sums), scale, total); }

#else

using ByteSums = Shorts;
using ScaledSums = Ints;

template <bool FRESH> INLINE void add_bytes(Shorts& sum, Bits a, Ints b) {
  if constexpr (FRESH) sum = dot_bytes(a, b), settle(sum);
  else accumulate(sum, dot_bytes(a, b));
}
INLINE Floats times_multiple(Shorts sums, Ints multiple) { return to_floats(dot_shorts(sums, (Shorts)multiple)); }
template <int HALF> INLINE Shorts integer_scale(Shorts both) {
#if defined(FORERUN_GENERIC)
  return (Shorts)(((Bits)both >> 16 * HALF & 0xffff) * 0x10001);
#else
  return (Shorts)shuffle_bytes((Bits)both, (Bits)(lane_indices() & 3) * 0x04040404 + (HALF ? 0x03020302 : 0x01000100));
#endif
}
// The multiplication that widens the sums applies the scale for free.
INLINE Ints add_scaled(Ints total, Shorts sums, Shorts scale) { return total + dot_shorts(sums, scale); }

#endif

}  // namespace
}  // namespace forerun
