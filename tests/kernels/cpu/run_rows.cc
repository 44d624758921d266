// Runs a generated kernel without JAX, with an unreadable page beside every buffer.
//
// Reads the image's length, the image and the inputs. Writes the results twice: from buffers that
// start after such a page, on one thread, and from buffers that end before one, on three.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>

#include "kernels.h"
#include "rows.h"

namespace {

bool at_end;
thread_local void* scratch;

char* Guarded(size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), pages = (bytes + page - 1) / page * page;
  void* all = mmap(nullptr, pages + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* usable = static_cast<char*>(all) + page;
  if (all == MAP_FAILED || mprotect(usable, pages, PROT_READ | PROT_WRITE)) std::abort();
  std::memset(usable, at_end ? 0xFF : 0x5A, pages);
  return at_end ? usable + pages - bytes : usable;
}

std::string Read(size_t bytes) {
  std::string content(bytes, 0);
  if (std::fread(content.data(), 1, bytes, stdin) != bytes) std::abort();
  return content;
}

// As XLA does on its threads. New threads inherit it.
void FlushSubnormals() {
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

int Fail(const char* reason) { return std::fputs(reason, stderr), 1; }

}  // namespace

// The linker's --wrap sends the kernel's scratch memory here. It is as strict as macOS.
extern "C" void* __wrap_aligned_alloc(size_t alignment, size_t bytes) {
  return bytes % alignment ? nullptr : scratch = Guarded(bytes);
}
extern "C" void __real_free(void*);
extern "C" void __wrap_free(void* memory) { __real_free(memory == scratch ? nullptr : memory); }

// The test knows what the processor runs, and this spares it compiling the other kernels.
const jax_ops::InstructionSet* jax_ops::FindInstructionSet(std::string_view) {
  static const InstructionSet any = {"", nullptr, nullptr, true};
  return &any;
}

int main() {
  FlushSubnormals();
  uint64_t length;
  std::memcpy(&length, Read(8).data(), 8);
  jax_ops::RowKernel kernel;
  if (const char* reason = kernel.Load(Read(length))) return Fail(reason);
  std::vector<size_t> sizes;
  std::vector<std::string> inputs;
  for (const auto& buffer : kernel.buffers()) {
    sizes.push_back(buffer.bytes);
    if (inputs.size() < kernel.inputs()) inputs.push_back(Read(sizes.back()));
  }

  for (const int threads : {1, 3}) {
    at_end = threads > 1;
    std::vector<char*> data;
    for (const size_t bytes : sizes) data.push_back(Guarded(bytes));
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].copy(data[i], sizes[i]);
    std::vector<std::thread> helpers;
    const jax_ops::Pool pool{threads, [&](auto task) { helpers.emplace_back(task); }};
    const char* reason;  // a new thread has no scratch memory yet
    std::thread([&] { reason = kernel.Run(pool, data.data()); }).join();
    if (reason) return Fail(reason);
    for (std::thread& helper : helpers) helper.join();
    for (size_t i = 0; i < data.size(); ++i) {
      if (i >= inputs.size()) {
        std::fwrite(data[i], 1, sizes[i], stdout);
      } else if (std::memcmp(data[i], inputs[i].data(), sizes[i])) {
        return Fail("the kernel changed an input");
      }
    }
  }
}
