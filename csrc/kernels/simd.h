// Vector types, and the few operations that the compilers' vector extensions do not express well.
// Highway would serve too, but it has no package on PyPI, so an install would have to carry it or fetch it.
#pragma once
#include <cstring>

#include "../kernels.h"

#if defined(FORERUN_EMULATED) && defined(FORERUN_AVX512)
#include "../check/emulated_avx512.h"
#elif defined(FORERUN_AVX512) || defined(FORERUN_AVX2)
#pragma GCC diagnostic push
#if !defined(__clang__)  // GCC 12 warns about its own AVX-512 intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(FORERUN_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#if defined(__clang__)
#define NOINLINE __attribute__((noinline))
#else
#define NOINLINE __attribute__((noinline, noclone))
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define UNROLLED _Pragma("GCC unroll 32")

namespace forerun {
namespace {

// TILE is the most rows that a kernel multiplies at once: as many as leave their sums in registers.
#if defined(FORERUN_AVX512)
constexpr long LANES = 16, REGISTERS = 32, TILE = 12;
#elif defined(FORERUN_AVX2)
constexpr long LANES = 8, REGISTERS = 16, TILE = 6;
#elif defined(FORERUN_NEON)
constexpr long LANES = 4, REGISTERS = 32, TILE = 12;
#else
constexpr long LANES = 4, REGISTERS = 16, TILE = 4;
#endif
constexpr long VECTOR_BYTES = LANES * 4;

using Floats = float __attribute__((vector_size(VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(VECTOR_BYTES)));
using Bits = uint32_t __attribute__((vector_size(VECTOR_BYTES)));
using Shorts = int16_t __attribute__((vector_size(VECTOR_BYTES)));
using UnsignedShorts = uint16_t __attribute__((vector_size(VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(VECTOR_BYTES / 2)));  // 16 bits for each lane
using BytePairs = int8_t __attribute__((vector_size(VECTOR_BYTES / 2)));
using LaneBytes = uint8_t __attribute__((vector_size(LANES)));

// With memcpy in its place, GCC keeps arrays of vectors in memory.
template <class T> struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};
template <class T> INLINE T load(const void* from) { return static_cast<const Unaligned<T>*>(from)->value; }
template <class T> INLINE void store(void* to, T value) { static_cast<Unaligned<T>*>(to)->value = value; }
INLINE Floats splat(float x) { return x - Floats{}; }

// Each instruction set defines:
//   mul_add(a, b, c)     a * b + c, rounded in the same way wherever it is used
//   from_half, to_half   IEEE binary16, to nearest even
//   widen                zero-extends Halves, and sign-extends BytePairs
//   widen_bytes(from)    sign-extends a byte for each lane
//   dot_shorts(a, b)     sums the two products in each 32-bit lane
//   dot_bytes(a, b)      sums the two products in each 16-bit lane; `a` holds 0 to 63, and `b` is signed
//   any(mask)
#if defined(FORERUN_AVX512)

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE Floats from_half(Halves h) { return (Floats)_mm512_cvtph_ps((__m256i)h); }
INLINE Halves to_half(Floats x) { return (Halves)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Bits widen(Halves h) { return (Bits)_mm512_cvtepu16_epi32((__m256i)h); }
INLINE Shorts widen(BytePairs b) { return (Shorts)_mm512_cvtepi8_epi16((__m256i)b); }
INLINE Ints widen_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE Ints dot_shorts(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Shorts dot_bytes(Bits a, Ints b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0; }

#elif defined(FORERUN_AVX2)

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats from_half(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Halves to_half(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Bits widen(Halves h) { return (Bits)_mm256_cvtepu16_epi32((__m128i)h); }
INLINE Shorts widen(BytePairs b) { return (Shorts)_mm256_cvtepi8_epi16((__m128i)b); }
INLINE Ints widen_bytes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
INLINE Ints dot_shorts(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Shorts dot_bytes(Bits a, Ints b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }

#elif defined(FORERUN_NEON)

INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats from_half(Halves h) { return (Floats)vcvt_f32_f16((float16x4_t)h); }
INLINE Halves to_half(Floats x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }
INLINE Bits widen(Halves h) { return (Bits)vmovl_u16((uint16x4_t)h); }
INLINE Shorts widen(BytePairs b) { return (Shorts)vmovl_s8((int8x8_t)b); }
INLINE Ints widen_bytes(const void* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(from)))));
}
INLINE Ints dot_shorts(Shorts a, Shorts b) {
  int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
INLINE Shorts dot_bytes(Bits a, Ints b) {
  int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  return (Shorts)vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
}
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }

#else

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Bits widen(Halves h) { return __builtin_convertvector(h, Bits); }
INLINE Shorts widen(BytePairs b) { return __builtin_convertvector(b, Shorts); }
INLINE Ints widen_bytes(const void* from) {
  return __builtin_convertvector(load<LaneBytes>(from) ^ 128, Ints) - 128;
}
INLINE Floats from_half(Halves h) {
  Bits bits = widen(h), magnitude = (bits & 0x7fff) << 13;
  Bits finite = (Bits)((Floats)magnitude * 0x1p112f);
  return (Floats)(finite | ((Bits)((Ints)magnitude >= 0x0f800000) & 0x7f800000) | (bits & 0x8000) << 16);
}
INLINE Halves to_half(Floats x) {
  Bits bits = (Bits)x & 0x7fffffff;
  Bits normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Bits subnormal = (Bits)((Floats)bits + 0.5f) & 0x7ff;  // the addition rounds to a multiple of 2^-24
  Bits half = (Floats)bits < 0x1p-14f ? subnormal : normal;
  half = (Floats)bits >= 65520.f ? Bits{} + 0x7c00 : half;
  half = x != x ? Bits{} + 0x7e00 : half;
  return __builtin_convertvector(half | ((Bits)x >> 16 & 0x8000), Halves);
}
INLINE Ints dot_shorts(Shorts a, Shorts b) {
  return ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
INLINE Shorts dot_bytes(Bits a, Ints b) {
  return ((Shorts)a & 0xff) * ((Shorts)((UnsignedShorts)b << 8) >> 8) + ((Shorts)a >> 8) * ((Shorts)b >> 8);
}
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

#endif

// The running sums of the inner loops, and four bytes in every lane. Left to itself, GCC moves the sums from register
// to register and spills them, and broadcasts integers with an instruction that takes an arithmetic unit on AMD.
#if (defined(FORERUN_AVX512) || defined(FORERUN_AVX2)) && !defined(FORERUN_EMULATED)

INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
INLINE void accumulate(Ints& sum, Ints x) { asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(x)); }
INLINE void accumulate(Shorts& sum, Shorts x) { asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(x)); }
template <class V> INLINE void settle(V& x) { asm volatile("" : "+v"(x)); }  // it is computed here, and once
INLINE Ints broadcast(const void* from) {
  Ints result;
  asm volatile("vbroadcastss %1, %0" : "=v"(result) : "m"(*(const char (*)[4])from));
  return result;
}

#else

INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = mul_add(a, b, sum); }
INLINE void accumulate(Ints& sum, Ints x) { sum += x; }
INLINE void accumulate(Shorts& sum, Shorts x) { sum = (Shorts)((UnsignedShorts)sum + (UnsignedShorts)x); }  // wraps
template <class V> INLINE void settle(V&) {}
INLINE Ints broadcast(const void* from) { return load<int32_t>(from) + Ints{}; }

#endif

// Instructions that add whole dot products to each 32-bit lane: of four bytes with four, and of two bfloat16 with two.
// The weights' bytes are unsigned on x86 and signed on ARM.
#if defined(FORERUN_VNNI)
constexpr bool DOTS_BYTES = true;
constexpr int BYTE_CENTRE = 128;
#elif defined(FORERUN_NEON_DOT)
constexpr bool DOTS_BYTES = true;
constexpr int BYTE_CENTRE = 0;
#else
constexpr bool DOTS_BYTES = false;
constexpr int BYTE_CENTRE = 0;
#endif
#if defined(FORERUN_BF16)
constexpr bool DOTS_BFLOAT16 = true;
INLINE void accumulate_pairs(Floats& sum, Floats a, Floats b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#else
constexpr bool DOTS_BFLOAT16 = false;
#endif

// Makes the compiler read a value from memory again. Else GCC keeps a copy of it, which it then has to spill too.
template <class T> INLINE void forget(T& value) { asm volatile("" : "+m"(value)); }

// The same pointer, which the compiler cannot know. Else GCC computes all addresses near it early, and spills them.
template <class T> INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// The first or the second half of a vector.
template <int HALF> INLINE Halves half_of(Bits x) {
  union {
    Bits whole;
    Halves halves[2];
  } both = {x};
  return both.halves[HALF];
}

// x & MASK. A full tile leaves AVX2 no register for the mask, so there it comes from memory.
template <uint32_t MASK> INLINE Bits masked(Bits x) {
#if defined(FORERUN_AVX2)
  static constexpr Bits mask = {MASK, MASK, MASK, MASK, MASK, MASK, MASK, MASK};
  Bits result;
  asm volatile("vpand %2, %1, %0" : "=x"(result) : "x"(x), "m"(mask));
  return result;
#else
  return x & MASK;
#endif
}

}  // namespace
}  // namespace forerun
