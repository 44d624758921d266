#include "kernels.h"

namespace jax_ops {

const InstructionSet* AvailableInstructionSets() {
  static const InstructionSet sets[] = {
#ifdef __x86_64__
      {"avx512", avx512::ReduceBlock, avx512::FindInBlock, avx512::QuantizeRows},
      {"avx2", avx2::ReduceBlock, avx2::FindInBlock, avx2::QuantizeRows},
#endif
      {"baseline", baseline::ReduceBlock, baseline::FindInBlock, baseline::QuantizeRows},
      {nullptr, nullptr, nullptr, nullptr}};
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
