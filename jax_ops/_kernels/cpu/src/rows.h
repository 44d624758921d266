// Loading and running a kernel that the row compiler made. llvm/image.py writes the format.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "parallel.h"

namespace jax_ops {

// Replaces each of `count` numbers in `x` with a function of it, and perhaps of the one in `y`.
void ApplyFunction(int64_t function, double* x, const double* y, int64_t count);

class RowKernel {
 public:
  struct Buffer {
    int64_t type, bytes, elements;  // `type` is XLA's number
  };

  // Returns why the image cannot be run, or null. The header is checked; the code is trusted.
  const char* Load(std::string_view image);

  // Runs on buffers that match `buffers()`. Returns why it could not, or null.
  const char* Run(const Pool& pool, char* const* data) const;

  // The inputs, and then the results.
  const std::vector<Buffer>& buffers() const { return buffers_; }
  size_t inputs() const { return inputs_; }

 private:
  // Does units [begin, end) of a stage. `aligned` says that each result starts a cache line.
  using Entry = void(char* const* data, char* scratch, int64_t stage, int64_t begin, int64_t end,
                     decltype(ApplyFunction)* library, bool aligned);
  struct Stage {
    int64_t units, work, run;
  };

  std::vector<Buffer> buffers_;
  std::vector<Stage> stages_;
  size_t inputs_ = 0, scratch_bytes_ = 0;
  std::shared_ptr<void> code_;
};

}  // namespace jax_ops
