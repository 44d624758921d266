#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jax_ops {
namespace {

#ifdef __x86_64__
struct Cpuid {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

// `__builtin_cpu_supports` knows this one only from GCC 11 and Clang 19.
bool HasAvxVnni() { return Cpuid(7, 1).a >> 4 & 1; }

// Generated kernels may use all of a level, and a virtual machine may hide any part of it.
bool HasLevel3() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
         Cpuid(1, 0).c & bit_F16C && Cpuid(1, 0).c & bit_MOVBE &&
         Cpuid(0x80000001, 0).c & bit_LZCNT;
}

bool HasLevel4() {
  return HasLevel3() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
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
      {"avx512", avx512::ReduceBlock, avx512::FindInBlock,
       __builtin_cpu_supports("avx512vnni") != 0},
      {"avx2", avx2::ReduceBlock, avx2::FindInBlock, HasAvxVnni()},
#endif
      {"baseline", baseline::ReduceBlock, baseline::FindInBlock, BaselineHasDot()},
      {}};
#ifdef __x86_64__
  // Every call of a kernel comes here, and in a virtual machine `cpuid` traps.
  static const int lacking = HasLevel4() ? 0 : HasLevel3() ? 1 : 2;
  return sets + lacking;
#else
  return sets;
#endif
}

const InstructionSet* FindInstructionSet(std::string_view name) {
  for (const InstructionSet* set = AvailableInstructionSets(); set->name; ++set) {
    if (name.empty() || name == set->name) return set;
  }
  return nullptr;
}

}  // namespace jax_ops
