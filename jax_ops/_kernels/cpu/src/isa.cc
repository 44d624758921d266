#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jax_ops {
namespace {

#ifdef __x86_64__
// `__builtin_cpu_supports` knows this one only from GCC 11 and Clang 19.
bool HasAvxVnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#endif

bool BaselineHasDot() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

}  // namespace

const InstructionSet* AvailableInstructionSets() {
  static const InstructionSet sets[] = {
#ifdef __x86_64__
      {"avx512", avx512::ReduceBlock, avx512::FindInBlock, avx512::QuantizeRows,
       __builtin_cpu_supports("avx512vnni") != 0},
      {"avx2", avx2::ReduceBlock, avx2::FindInBlock, avx2::QuantizeRows, HasAvxVnni()},
#endif
      {"baseline", baseline::ReduceBlock, baseline::FindInBlock, baseline::QuantizeRows,
       BaselineHasDot()},
      {}};
#ifdef __x86_64__
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  // Every processor with AVX2 also has F16C, FMA and the rest of x86-64-v3.
  if (!has_avx512) return sets + (__builtin_cpu_supports("avx2") ? 1 : 2);
#endif
  return sets;
}

const InstructionSet* FindInstructionSet(std::string_view name) {
  for (const InstructionSet* set = AvailableInstructionSets(); set->name; ++set) {
    if (name.empty() || name == set->name) return set;
  }
  return nullptr;
}

}  // namespace jax_ops
