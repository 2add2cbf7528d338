// What the products of bytes ask of an instruction set:
//   ByteSums, add_bytes       running sums of products of bytes, four to a 32-bit lane; but see neon_dots.h
//   times_multiple            those as one float for each lane, times a whole number in the form of `as_multiple`
//   ScaledSums, add_scaled    running sums of ByteSums times a small integer from `as_scale` or `byte_as_scale`
//   add_shorts                adds the two products of shorts in each 32-bit lane
//   shuffle_bytes             replaces each place, from 0 to 15, with that byte of a table from `in_each_quarter`
//   store_bytes               narrows a group of integers from -127 to 127
#pragma once
#include "../maths.h"

namespace forerun {
namespace {

#if defined(FORERUN_AVX512)
INLINE Bits shuffle_bytes(Bits x, Bits places) { return (Bits)_mm512_shuffle_epi8((__m512i)x, (__m512i)places); }
INLINE Bits in_each_quarter(const void* from) { return (Bits)_mm512_broadcast_i32x4(load<__m128i>(from)); }
#elif defined(FORERUN_AVX2)
INLINE Bits shuffle_bytes(Bits x, Bits places) { return (Bits)_mm256_shuffle_epi8((__m256i)x, (__m256i)places); }
INLINE Bits in_each_quarter(const void* from) {  // each time anew: a full tile leaves no register to keep it in
  Bits result;
  asm volatile("vbroadcasti128 %1, %0" : "=x"(result) : "m"(*(const char (*)[16])from));
  return result;
}
#elif defined(FORERUN_NEON)
INLINE Bits shuffle_bytes(Bits x, Bits places) { return (Bits)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)places); }
INLINE Bits in_each_quarter(const void* from) { return load<Bits>(from); }
#else
NOINLINE Bits shuffle_bytes(Bits x, Bits places) {
  uint8_t table[VECTOR_BYTES], bytes[VECTOR_BYTES];
  store(table, x), store(bytes, places);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Bits>(bytes);
}
INLINE Bits in_each_quarter(const void* from) { return load<Bits>(from); }
#endif

INLINE void store_bytes(int8_t* to, const Ints (&x)[GROUP / LANES]) {
#if defined(FORERUN_AVX2)
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                           _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#elif defined(FORERUN_NEON)
  UNROLLED for (long i = 0; i < GROUP / LANES; i += 4)
      vst1q_s8(to + i * LANES, vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)x[i], (int16x8_t)x[i + 1]),
                                         (int8x16_t)vuzp1q_s16((int16x8_t)x[i + 2], (int16x8_t)x[i + 3])));
#else
  UNROLLED for (long i = 0; i < GROUP / LANES; i++) store(to + i * LANES, __builtin_convertvector(x[i], LaneBytes));
#endif
}

// With 256 bits, the assembler must be told to use the encoding of AVX-VNNI, and not that of AVX-512.
#if defined(FORERUN_VNNI) && defined(FORERUN_AVX2)
#define VNNI(instruction) "%{vex%} " instruction
#else
#define VNNI(instruction) instruction
#endif

INLINE void add_shorts(Ints& sum, Shorts a, Shorts b) {
#if defined(FORERUN_VNNI) && !defined(FORERUN_EMULATED)
  asm(VNNI("vpdpwssd %2, %1, %0") : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += dot_shorts(a, b);
#endif
}

#if defined(FORERUN_VNNI) || defined(FORERUN_NEON_DOT)

using ByteSums = Ints;
using ScaledSums = Floats;  // a product of 32-bit integers takes longer than converting them
using IntegerScale = Floats;

#if defined(FORERUN_VNNI)
template <bool FRESH> INLINE void add_bytes(Ints& sum, Bits a, Ints b) {
  if constexpr (FRESH) sum = Ints{};
#if defined(FORERUN_EMULATED)
  for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(a >> shift & 255) * ((Ints)((Bits)b << (24 - shift)) >> 24);
#else
  asm volatile(VNNI("vpdpbusd %2, %1, %0") : "+v"(sum) : "v"(a), "v"(b));
#endif
}
#endif
INLINE float as_multiple(int32_t multiple) { return float(multiple); }
INLINE Floats times_multiple(Ints sums, Ints multiple) { return to_floats(sums) * (Floats)multiple; }
INLINE Floats as_scale(Ints scale) { return to_floats(scale); }
template <int BYTE> INLINE Floats byte_as_scale(Bits x) { return to_floats((Ints)(x >> 8 * BYTE & 255)); }
INLINE void add_scaled(Floats& total, Ints sums, Floats scale) { total = mul_add(to_floats(sums), scale, total); }

#else

using ByteSums = Shorts;
using ScaledSums = Ints;
using IntegerScale = Shorts;

template <bool FRESH> INLINE void add_bytes(Shorts& sum, Bits a, Ints b) {
  if constexpr (FRESH) sum = dot_bytes(a, b), settle(sum);
  else accumulate(sum, dot_bytes(a, b));
}
// The multiplication that widens the sums applies a factor for free, if both shorts of a lane hold it.
INLINE uint32_t as_multiple(int32_t multiple) { return multiple * 0x10001u; }
INLINE Floats times_multiple(Shorts sums, Ints multiple) { return to_floats(dot_shorts(sums, (Shorts)multiple)); }
#if defined(FORERUN_GENERIC)
INLINE Shorts as_scale(Ints scale) { return (Shorts)((Bits)(scale & 0xffff) * 0x10001); }
template <int BYTE> INLINE Shorts byte_as_scale(Bits x) { return as_scale((Ints)(x >> 8 * BYTE & 255)); }
#else
// Each byte of PLACES names a byte of the same lane, or is 0x80 for zero.
template <uint32_t PLACES> INLINE Shorts within_lanes(Bits x) {
  return (Shorts)shuffle_bytes(x, (Bits)(lane_indices() & 3) * 0x04040404 + PLACES);
}
INLINE Shorts as_scale(Ints scale) { return within_lanes<0x01000100>((Bits)scale); }
template <int BYTE> INLINE Shorts byte_as_scale(Bits x) { return within_lanes<0x80008000 + BYTE * 0x10001>(x); }
#endif
INLINE void add_scaled(Ints& total, Shorts sums, Shorts scale) { total += dot_shorts(sums, scale); }

#endif

#if !defined(FORERUN_NEON_DOT)
// Adds one step of a row, whose four bytes are at `inputs`, to the sums of WIDTH strips.
template <bool FRESH, long WIDTH>
INLINE void add_step(ByteSums (&sums)[WIDTH], const Bits (&codes)[WIDTH], const int8_t* inputs) {
#if defined(FORERUN_VNNI) && defined(FORERUN_AVX512) && !defined(FORERUN_EMULATED)
  if constexpr (WIDTH == 1) {  // the instruction broadcasts by itself
    if constexpr (FRESH) sums[0] = Ints{};
    asm volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums[0]) : "v"(codes[0]), "m"(*(const char (*)[4])inputs));
    return;
  }
#endif
  const Ints four = broadcast(inputs);
  UNROLLED for (long strip = 0; strip < WIDTH; strip++) add_bytes<FRESH>(sums[strip], codes[strip], four);
}
#endif

}  // namespace
}  // namespace forerun
