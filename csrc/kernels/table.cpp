// Compiled once for each instruction set. All but the table has internal linkage, and no template of the standard
// library is used, so no code for one instruction set can stand in for another's.
#include "attention.h"
#include "choose.h"
#include "delta.h"
#include "elementwise.h"
#include "multiply.h"
#include "pack.h"

namespace forerun {

#define KERNELS(name)                                                                                      \
  const Kernels name##_kernels = {#name,   LANES,    TILE,      lay_out,     pack, pack_quantized, unpack, \
                                  prepare, multiply, normalize, sum_squares, map,  rotate,                 \
                                  store_row, attend, recur,     apply,       choose}

#if defined(FORERUN_BF16)
KERNELS(avx512_bf16);
#elif defined(FORERUN_VNNI)
KERNELS(avx512_vnni);
#elif defined(FORERUN_AVX512)
KERNELS(avx512);
#elif defined(FORERUN_AVX2)
KERNELS(avx2);
#elif defined(FORERUN_NEON_DOT)
KERNELS(neon_dot);
#elif defined(FORERUN_NEON)
KERNELS(neon);
#else
KERNELS(generic);
#endif

}  // namespace forerun
