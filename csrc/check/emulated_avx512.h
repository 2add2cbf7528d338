// Lets the AVX-512 kernels run on an AVX2 machine, through SIMDe. For the checker only.
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

// SIMDe 0.7 gives this alias the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7 lacks these four. Each is its 256-bit form on both halves.
namespace emulated {

template <class Whole, class Half, class Input, class Convert> static Whole by_halves(Input input, Convert convert) {
  Half in[2];
  memcpy(in, &input, sizeof in);
  decltype(convert(in[0])) out[2] = {convert(in[0]), convert(in[1])};
  Whole whole;
  memcpy(&whole, out, sizeof whole);
  return whole;
}

}  // namespace emulated

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtph_ps(x) emulated::by_halves<__m512, __m128i>(x, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtps_ph(x, rounding) \
  emulated::by_halves<__m256i, __m256>(x, [](__m256 half) { return _mm256_cvtps_ph(half, rounding); })
#define _mm512_cvtepu16_epi32(x) \
  emulated::by_halves<__m512i, __m128i>(x, [](__m128i half) { return _mm256_cvtepu16_epi32(half); })
#define _mm512_cvtepi8_epi32(x) \
  emulated::by_halves<__m512i, long long>(x, [](long long half) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)); })
