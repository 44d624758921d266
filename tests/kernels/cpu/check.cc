// Runs the kernels of every instruction set on seeded random problems against scalar references.
//
// It needs no JAX, so that it can run under the sanitizers and under an emulator. Each buffer is an
// allocation of its exact size at an odd address, so one byte too far is caught.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "kernels.h"

using namespace jax_ops;

namespace {

std::mt19937_64 random_bits(1);

int64_t Between(int64_t low, int64_t high) { return low + random_bits() % (high - low + 1); }

// Lengths of every magnitude, often at or beside a power of two.
int64_t Length(int64_t most) {
  const int64_t power = int64_t{1} << Between(0, std::log2(most));
  const int64_t length = Between(0, 1) ? power + Between(-1, 1) : Between(power, 2 * power);
  return std::clamp<int64_t>(length, 1, most);
}

struct Buffer {
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(char* bytes) const { operator delete(bytes, kLine); }
  };
  explicit Buffer(int64_t bytes, int64_t skew = Between(0, 3))
      : skew(skew), storage(static_cast<char*>(operator new(skew + bytes, kLine))) {}
  char* data() const { return storage.get() + skew; }
  uint64_t Get(int64_t index, int bytes) const {
    uint64_t bits = 0;
    std::memcpy(&bits, data() + index * bytes, bytes);
    return bits;
  }
  void Set(int64_t index, int bytes, uint64_t bits) {
    std::memcpy(data() + index * bytes, &bits, bytes);
  }
  int64_t skew;
  std::unique_ptr<char, Free> storage;
};

// The value of a bit pattern, from the definition of its format.
long double Decode(Type type, uint64_t bits) {
  const int width = 8 * type.bytes;
  const bool negative = bits >> (width - 1) & 1;
  if (type.format == Format::kUnsigned) return bits;
  if (type.format == Format::kSigned) return int64_t(bits << (64 - width)) >> (64 - width);
  const int exponent_bits = width - 1 - type.mantissa_bits, all_ones = (1 << exponent_bits) - 1;
  const int exponent = bits >> type.mantissa_bits & all_ones;
  const uint64_t one = uint64_t{1} << type.mantissa_bits, mantissa = bits & (one - 1);
  double value = std::ldexp(double(exponent ? one + mantissa : mantissa),
                            std::max(exponent, 1) - all_ones / 2 - type.mantissa_bits);
  if (exponent == all_ones) value = mantissa ? NAN : INFINITY;
  return negative ? -value : value;
}

// Random integers, or floats of moderate size among which about two in all are special.
void Fill(Buffer& buffer, Type type, int64_t size) {
  const int width = 8 * type.bytes, m = type.mantissa_bits;
  const uint64_t sign = uint64_t{1} << (width - 1), mantissa = (uint64_t{1} << m) - 1;
  const uint64_t infinity = (sign - 1) & ~mantissa, one = (infinity >> 1) & ~mantissa;
  for (int64_t i = 0; i < size; ++i) {
    uint64_t bits = random_bits();
    if (type.format == Format::kFloat) {
      bits = (bits & (sign | mantissa)) | (one - (uint64_t(Between(0, 14)) << m));
    }
    buffer.Set(i, type.bytes, bits);
  }
  for (int64_t n = type.format == Format::kFloat ? Between(0, 4) : 0; n > 0; --n) {
    const uint64_t special[] = {0, infinity, infinity | 1, sign - 1};
    buffer.Set(Between(0, size - 1), type.bytes, special[Between(0, 3)] | (random_bits() & sign));
  }
}

bool Same(long double a, long double b) { return a == b || (a != a && b != b); }

// Runs `kernel` on each instruction set with a random number of threads, then asks `correct`.
template <class Kernel, class Correct>
bool OnEverySet(Kernel kernel, Correct correct) {
  for (const InstructionSet* isa = AvailableInstructionSets(); isa->name; ++isa) {
    std::vector<std::thread> threads;
    kernel(*isa, Pool{Between(1, 5), [&](auto task) { threads.emplace_back(task); }});
    for (auto& thread : threads) thread.join();
    if (!correct()) return std::printf("%s: ", isa->name), false;
  }
  return true;
}

Type OrderedType() {
  const Type floats[] = {kFloat16, kBFloat16, kFloat32, kFloat64};
  const Type integer{Between(0, 1) ? Format::kSigned : Format::kUnsigned, 1 << Between(0, 3)};
  return Between(0, 1) ? floats[Between(0, 3)] : integer;
}

// Fills `n` with lengths whose product, which it returns, is close to `most`.
int64_t DrawShape(int64_t* n, int count, int64_t most) {
  int64_t size = 1;
  for (int i = 0; i < count; ++i) {
    const int64_t room = std::max<int64_t>(1, most / size);
    size *= n[i] = i == count - 1 ? room : Between(0, 2) ? Length(room) : 1;
  }
  std::shuffle(n, n + count, random_bits);
  return size;
}

bool CheckReduction(int64_t budget_bytes) {
  const Type type = OrderedType();
  const Kind kind = Kind(Between(0, type.format == Format::kFloat ? 2 : 1));
  int64_t n[5];
  const int64_t size = DrawShape(n, 5, budget_bytes / type.bytes);
  const int64_t out_size = n[0] * n[2] * n[4];
  Buffer in(size * type.bytes), out(out_size * type.bytes);
  Fill(in, type, size);

  std::vector<long double> expected(out_size, kind == Kind::kMin ? INFINITY : -INFINITY);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t item = i / n[4] / n[3];
    long double& best = expected[(item / n[2] / n[1] * n[2] + item % n[2]) * n[4] + i % n[4]];
    long double value = Decode(type, in.Get(i, type.bytes));
    if (kind == Kind::kAbsMax) value = std::fabs(value);
    if (value != value || (kind == Kind::kMin ? value < best : value > best)) best = value;
  }
  const auto kernel = [&](const InstructionSet& isa, const Pool& pool) {
    std::memset(out.data(), 0x55, out_size * type.bytes);
    Reduce(isa, pool, {type, kind, in.data(), out.data(), n[0], n[1], n[2], n[3], n[4]});
  };
  const bool passed = OnEverySet(kernel, [&] {
    for (int64_t i = 0; i < out_size; ++i) {
      if (!Same(Decode(type, out.Get(i, type.bytes)), expected[i])) return false;
    }
    return true;
  });
  if (!passed) {
    std::printf("reduction %d of format %d, %d bytes, [%ld, %ld, %ld, %ld, %ld]\n", int(kind),
                int(type.format), type.bytes, long(n[0]), long(n[1]), long(n[2]), long(n[3]),
                long(n[4]));
  }
  return passed;
}

// A call picks its way of reading by the clock, so here each is asked for by name.
bool CheckStreams(int64_t) {
  const Type type{Format::kSigned, 1 << Between(0, 3)};
  const bool is_long = Between(0, 7) == 0;
  const int64_t length = (is_long ? Between(65000, 67000) : Between(8, 3000)) / type.bytes;
  const int64_t rows = Length(is_long ? 6 : 200);
  const Reading reading = Between(0, 1) ? Reading::kStreams : Reading::kPages;
  const bool columns = Between(0, 1), accumulate = Between(0, 1);
  const int64_t count = columns ? Between(1, 2) : rows, reduced = columns ? rows : length;
  const int64_t stride = columns ? length : 1, width = Between(0, 1) ? stride : Between(1, stride);
  const int64_t out_bytes = count * stride * type.bytes;
  Buffer in(reduced * out_bytes), in_order(out_bytes), in_streams(out_bytes);
  Fill(in, type, count * reduced * stride);
  const auto kernel = [&](const InstructionSet& isa, const Pool&) {
    Fill(in_order, type, count * stride);
    std::memcpy(in_streams.data(), in_order.data(), out_bytes);
    isa.reduce({type, Kind::kMax, in.data(), in_order.data(), count, reduced, width, stride,
                accumulate, Reading::kInOrder});
    isa.reduce({type, Kind::kMax, in.data(), in_streams.data(), count, reduced, width, stride,
                accumulate, reading});
  };
  const bool passed = OnEverySet(
      kernel, [&] { return std::memcmp(in_order.data(), in_streams.data(), out_bytes) == 0; });
  if (!passed) {
    std::printf("streams of %d bytes, [%ld, %ld, %ld of %ld]\n", type.bytes, long(count),
                long(reduced), long(width), long(stride));
  }
  return passed;
}

bool CheckSearch(int64_t budget_bytes) {
  const Type type = OrderedType();
  const Kind kind = Kind(Between(0, 1));
  int64_t n[3];
  const int64_t size = DrawShape(n, 3, budget_bytes / type.bytes), out_size = n[0] * n[2];
  const int index_bytes = 4 << Between(0, 1);
  Buffer in(size * type.bytes), out(out_size * index_bytes);
  Fill(in, type, size);

  std::vector<long double> best(out_size);
  std::vector<uint64_t> expected(out_size);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t row = i / n[2] % n[1], result = i / n[2] / n[1] * n[2] + i % n[2];
    const long double value = Decode(type, in.Get(i, type.bytes)), before = best[result];
    const bool better = value != value || (kind == Kind::kMin ? value < before : value > before);
    if (row == 0 || (better && before == before)) best[result] = value, expected[result] = row;
  }
  const auto kernel = [&](const InstructionSet& isa, const Pool& pool) {
    std::memset(out.data(), 0x55, out_size * index_bytes);
    Locate(isa, pool, {type, kind, in.data(), out.data(), index_bytes, n[0], n[1], n[2]});
  };
  const bool passed = OnEverySet(kernel, [&] {
    for (int64_t i = 0; i < out_size; ++i) {
      if (out.Get(i, index_bytes) != expected[i]) return false;
    }
    return true;
  });
  if (!passed) {
    std::printf("search %d of format %d, %d bytes, [%ld, %ld, %ld]\n", int(kind), int(type.format),
                type.bytes, long(n[0]), long(n[1]), long(n[2]));
  }
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  const int rounds = argc > 1 ? std::atoi(argv[1]) : 1000;
  int failed = 0;
  for (int round = 0; round < rounds; ++round) {
    // Some problems are large enough to be shared between threads.
    const int64_t budget_bytes = round % 25 ? Length(1 << 16) : Between(3 << 19, 5 << 20);
    for (const auto check : {CheckReduction, CheckStreams, CheckSearch}) {
      failed += !check(budget_bytes);
    }
  }
  for (const InstructionSet* isa = AvailableInstructionSets(); isa->name; ++isa) {
    std::printf("%s ", isa->name);
  }
  std::printf("kernels\n%d passed, %d failed\n", 3 * rounds - failed, failed);
  return failed != 0;
}
