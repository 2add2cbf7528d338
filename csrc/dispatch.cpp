#include "dispatch.h"

#if defined(FORERUN_HAS_AVX2)
#include <cpuid.h>
#elif defined(FORERUN_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(FORERUN_HAS_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace forerun {
namespace {

// The kernels of an instruction set that adds dot products to another.
template <const Kernels& BASE, const MatMulKernels& PRODUCTS> const Kernels* extended(const char* name) {
  static const Kernels kernels = [&] {
    Kernels result = BASE;
    static_cast<MatMulKernels&>(result) = PRODUCTS;
    result.name = name;
    return result;
  }();
  return &kernels;
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(FORERUN_HAS_AVX2)
  unsigned a, b, features = 0, d;
  __get_cpuid(1, &a, &b, &features, &d);
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C);
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  bool vnni = avx2 && avx512 && __builtin_cpu_supports("avx512vnni");
  // The bfloat16 dot product doubles the arithmetic of AMD's cores. It is untimed on Intel's, so comes second.
  bool bf16 = vnni && __builtin_cpu_supports("avx512bf16"), amd = __builtin_cpu_is("amd");
  if (bf16 && amd) found.push_back(extended<avx512_kernels, avx512_bf16_products>("avx512_bf16"));
  if (vnni) found.push_back(extended<avx512_kernels, avx512_vnni_products>("avx512_vnni"));
  if (bf16 && !amd) found.push_back(extended<avx512_kernels, avx512_bf16_products>("avx512_bf16"));
  if (avx2 && avx512) found.push_back(&avx512_kernels);
#if defined(FORERUN_HAS_AVX_VNNI)
  unsigned leaf_7_1 = 0, c;
  __get_cpuid_count(7, 1, &leaf_7_1, &b, &c, &d);
  constexpr unsigned AVX_VNNI = 1 << 4;  // older compilers lack the name
  if (avx2 && leaf_7_1 & AVX_VNNI) found.push_back(extended<avx2_kernels, avx_vnni_products>("avx_vnni"));
#endif
  if (avx2) found.push_back(&avx2_kernels);
#elif defined(FORERUN_HAS_NEON)
  bool dot = false, i8mm = false;
#if defined(__APPLE__)
  int answer = 0;
  size_t size = sizeof answer;
  dot = true, i8mm = sysctlbyname("hw.optional.arm.FEAT_I8MM", &answer, &size, nullptr, 0) == 0 && answer;
#elif defined(__linux__)
  constexpr unsigned long ASIMDDP = 1 << 20, I8MM = 1 << 13;  // older C libraries lack the names
  dot = getauxval(AT_HWCAP) & ASIMDDP, i8mm = dot && getauxval(AT_HWCAP2) & I8MM;
#endif
  if (i8mm) found.push_back(extended<neon_kernels, neon_i8mm_products>("neon_i8mm"));
  if (dot) found.push_back(extended<neon_kernels, neon_dot_products>("neon_dot"));
  found.push_back(&neon_kernels);
#elif defined(FORERUN_EMULATED)
  found.push_back(extended<avx512_kernels, avx512_vnni_products>("avx512_vnni"));
  found.push_back(&avx512_kernels);
  found.push_back(extended<avx2_kernels, avx_vnni_products>("avx_vnni"));
#endif
  found.push_back(&generic_kernels);
  return found;
}

}  // namespace forerun
