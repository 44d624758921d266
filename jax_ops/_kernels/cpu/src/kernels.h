// The threaded operators. They allocate no array, and trust their arguments: ffi.cc checks them.
#pragma once

#include <string_view>

#include "isa.h"
#include "parallel.h"

namespace jax_ops {

// [outer, planes, middle, rows, inner] reduced over planes and rows, into [outer, middle, inner].
struct Reduction {
  Type type;
  Kind kind;
  const char* in;
  char* out;
  int64_t outer, planes, middle, rows, inner;
};

// The first row of [outer, rows, inner] that holds each extreme, as [outer, inner] integers.
struct Search {
  Type type;
  Kind kind;
  const char* in;
  char* out;
  int64_t index_bytes, outer, rows, inner;
};

// The available set of this name, or null. The empty name stands for the best.
const InstructionSet* FindInstructionSet(std::string_view name);

void Reduce(const InstructionSet& isa, const Pool& pool, const Reduction& reduction);
void Locate(const InstructionSet& isa, const Pool& pool, const Search& search);

}  // namespace jax_ops
