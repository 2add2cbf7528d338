// Compiled once for each instruction set. All but the table has internal linkage, and no template of the standard
// library is used, so no code for one instruction set can stand in for another's.
#include "matmul.h"
#if !defined(FORERUN_VNNI) && !defined(FORERUN_NEON_DOT)
#include "attention.h"
#include "sample.h"
#include "selection.h"
#include "delta.h"
#define OTHER_KERNELS                                                                                             \
  normalize, dot, map, rotate, store_rows, move_slot, attend, merge_spans, score_groups, copy_slots, recur, scan, \
      apply, find_peaks, shortlist, filter_floor, sample
#endif

namespace forerun {

#define PRODUCTS {lay_out, pack, unpack, prepare, multiply}
#define KERNELS(name) const Kernels name##_kernels = {PRODUCTS, #name, LANES, TILE, OTHER_KERNELS}

#if defined(FORERUN_BF16)
const MatMulKernels avx512_bf16_products = PRODUCTS;
#elif defined(FORERUN_VNNI) && defined(FORERUN_AVX2)
const MatMulKernels avx_vnni_products = PRODUCTS;
#elif defined(FORERUN_VNNI)
const MatMulKernels avx512_vnni_products = PRODUCTS;
#elif defined(FORERUN_AVX512)
KERNELS(avx512);
#elif defined(FORERUN_AVX2)
KERNELS(avx2);
#elif defined(FORERUN_NEON_I8MM)
const MatMulKernels neon_i8mm_products = PRODUCTS;
#elif defined(FORERUN_NEON_DOT)
const MatMulKernels neon_dot_products = PRODUCTS;
#elif defined(FORERUN_NEON)
KERNELS(neon);
#else
KERNELS(generic);
#endif

}  // namespace forerun
