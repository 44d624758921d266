// The single-threaded kernels, which are compiled once per instruction set, and the choice of one.
//
// Code compiled for one instruction set includes only this header and simd.h. An inline function
// shared with other code could be linked in its AVX-512 form and run where that is illegal.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_ops {

enum class Format { kSigned, kUnsigned, kFloat };

// An element type. bool is an unsigned byte.
struct Type {
  Format format;
  int bytes;
  int mantissa_bits = 0;
};

constexpr Type kFloat16{Format::kFloat, 2, 10};
constexpr Type kBFloat16{Format::kFloat, 2, 7};
constexpr Type kFloat32{Format::kFloat, 4, 23};
constexpr Type kFloat64{Format::kFloat, 8, 52};

enum class Kind { kMax, kMin, kAbsMax };

// Whether memory is read from several distant stretches side by side, which is a fifth faster on
// Zen 3, or in order, or in order while the next few pages are fetched side by side.
enum class Reading { kStreams, kInOrder, kPages };
constexpr int kReadings = 3;

// Part of an array [count, reduced, stride], of which `width` columns are reduced into
// [count, stride]. Lengths are in elements and positive. No pointer needs any alignment.
struct Block {
  Type type;
  Kind kind;
  const char* in;
  char* out;
  int64_t count, reduced, width, stride;
  bool accumulate;  // `out` already holds a partial result
  Reading reading = Reading::kInOrder;
};

// The most bytes of results that `find` takes in a row of a block.
constexpr int64_t kMostFoundBytes = 8 << 10;

struct InstructionSet {
  const char* name;
  void (*reduce)(const Block&);
  // After `reduce`, notes for each result the first of its rows that holds it.
  void (*find)(const Block&, int32_t* found);
  bool has_dot;  // VNNI or Arm's dot product, which only generated kernels use
};

// The sets that this processor runs, best first, up to one whose name is null.
const InstructionSet* AvailableInstructionSets();

#define JAX_OPS_DECLARE_KERNELS(isa)        \
  namespace isa {                           \
  void ReduceBlock(const Block&);           \
  void FindInBlock(const Block&, int32_t*); \
  }
JAX_OPS_DECLARE_KERNELS(avx512)
JAX_OPS_DECLARE_KERNELS(avx2)
JAX_OPS_DECLARE_KERNELS(baseline)

}  // namespace jax_ops
