#include "rows.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "kernels.h"

namespace jax_ops {
namespace {

#if defined(__x86_64__)
constexpr std::string_view kArchitecture = "x86_64";
#elif defined(__aarch64__)
constexpr std::string_view kArchitecture = "aarch64";
#else
constexpr std::string_view kArchitecture = "other";
#endif
constexpr int64_t kCacheLine = 64;

// Each thread keeps scratch memory of up to this size. From malloc it would often come out of
// another core's cache, which takes longer than a small matmul.
constexpr size_t kMostKept = 1 << 20;

class Scratch {
 public:
  ~Scratch() { std::free(memory_); }

  char* Get(size_t bytes) {
    if (bytes > bytes_) {
      std::free(memory_);
      memory_ = std::aligned_alloc(kCacheLine, bytes);
      bytes_ = memory_ ? bytes : 0;
    }
    return static_cast<char*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  size_t bytes_ = 0;
};

struct Header {
  char magic[8], architecture[8], instruction_set[8];
  uint64_t uses_dot, inputs, results, stages, scratch_bytes, code_bytes;
};

std::string_view Name(const char (&padded)[8]) { return {padded, strnlen(padded, 8)}; }

// Moves `count` records from the front of `image`, if it holds so many.
template <class Record>
bool Take(std::string_view& image, uint64_t count, std::vector<Record>& records) {
  if (count == 0 || count > image.size() / sizeof(Record)) return false;
  records.resize(count);
  std::memcpy(records.data(), image.data(), count * sizeof(Record));
  image.remove_prefix(count * sizeof(Record));
  return true;
}

}  // namespace

const char* RowKernel::Load(std::string_view image) {
  std::vector<Header> headers;
  if (!Take(image, 1, headers) || Name(headers[0].magic) != "jaxrows3") {
    return "the kernel was not made by this version of jax_ops";
  }
  const Header& header = headers[0];
  const std::string_view isa = Name(header.instruction_set);
  const InstructionSet* set = isa.empty() ? nullptr : FindInstructionSet(isa);
  if (Name(header.architecture) != kArchitecture || !set || (header.uses_dot && !set->has_dot)) {
    return "this processor does not run the kernel's instruction set";
  }
  if (!Take(image, header.inputs + header.results, buffers_) || header.inputs > buffers_.size() ||
      !Take(image, header.stages, stages_) || image.size() != header.code_bytes) {
    return "the kernel is not as long as its header says";
  }
  inputs_ = header.inputs;
  scratch_bytes_ = std::max<size_t>(header.scratch_bytes, kCacheLine);

  const size_t bytes = image.size();
  void* code = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (code == MAP_FAILED) return "there is no memory for the kernel's code";
  code_.reset(code, [bytes](void* code) { munmap(code, bytes); });
  std::memcpy(code, image.data(), bytes);
  __builtin___clear_cache(static_cast<char*>(code), static_cast<char*>(code) + bytes);
  if (mprotect(code, bytes, PROT_READ | PROT_EXEC)) return "this process may not run new code";
  return nullptr;
}

const char* RowKernel::Run(const Pool& pool, char* const* data) const {
  bool aligned = true;
  for (size_t i = inputs_; i < buffers_.size(); ++i) {
    AdviseHugePages(data[i], buffers_[i].bytes);
    aligned &= reinterpret_cast<uintptr_t>(data[i]) % kCacheLine == 0;
  }

  const auto entry = reinterpret_cast<Entry*>(code_.get());
  std::atomic<bool> starved{false};
  // Larger scratch memory lasts for the call, and each thread allocates it once.
  std::mutex mutex;
  std::map<std::thread::id, Scratch> of_call;
  const auto own_scratch = [&]() -> Scratch& {
    thread_local Scratch kept;
    if (scratch_bytes_ <= kMostKept) return kept;
    const std::lock_guard lock(mutex);
    return of_call[std::this_thread::get_id()];
  };
  for (size_t stage = 0; stage < stages_.size() && !starved; ++stage) {
    const auto [units, work, run] = stages_[stage];
    const int64_t threads = std::max<int64_t>(pool.threads, 1);
    const int64_t runs = CeilDiv(units, std::max<int64_t>(run, 1) * threads) * threads;
    pool.ForRanges(units, std::min(pool.Tasks(work), runs), [&](int64_t begin, int64_t end) {
      char* scratch = own_scratch().Get(scratch_bytes_);
      if (!scratch) return starved.store(true);
      entry(data, scratch, stage, begin, end, ApplyFunction, aligned);
    });
  }
  return starved ? "there is no memory for the rows that the kernel keeps" : nullptr;
}

}  // namespace jax_ops
