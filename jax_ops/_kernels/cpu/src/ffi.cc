// The XLA FFI handlers. Anyone can call them through jax.ffi, so they check every argument.
#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "kernels.h"
#include "rows.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ops {
namespace {

namespace ffi = xla::ffi;
using ffi::DataType;

template <class Key, class Value>
std::optional<Value> Find(Key key, std::initializer_list<std::pair<Key, Value>> table) {
  for (const auto& [candidate, value] : table) {
    if (candidate == key) return value;
  }
  return std::nullopt;
}

std::optional<Type> FindType(DataType dtype) {
  return Find<DataType, Type>(
      dtype, {{DataType::F32, kFloat32}, {DataType::BF16, kBFloat16},
              {DataType::F16, kFloat16}, {DataType::F64, kFloat64},
              {DataType::S8, {Format::kSigned, 1}}, {DataType::U8, {Format::kUnsigned, 1}},
              {DataType::S16, {Format::kSigned, 2}}, {DataType::U16, {Format::kUnsigned, 2}},
              {DataType::S32, {Format::kSigned, 4}}, {DataType::U32, {Format::kUnsigned, 4}},
              {DataType::S64, {Format::kSigned, 8}}, {DataType::U64, {Format::kUnsigned, 8}},
              {DataType::PRED, {Format::kUnsigned, 1}}});
}

// Whether the buffer has as many elements as the product of `lengths`. Its layout is row-major.
bool Holds(const ffi::AnyBuffer& buffer, std::initializer_list<int64_t> lengths) {
  int64_t product = 1;
  for (const int64_t length : lengths) {
    if (length < 0 || __builtin_mul_overflow(product, length, &product)) return false;
  }
  return static_cast<int64_t>(buffer.element_count()) == product;
}

char* Data(const ffi::AnyBuffer& buffer) { return static_cast<char*>(buffer.untyped_data()); }

Pool Share(ffi::ThreadPool& threads) {
  return {threads.num_threads(),
          [&threads](std::function<void()> task) { threads.Schedule(std::move(task)); }};
}

ffi::Error Refuse(const char* reason) {
  return ffi::Error::InvalidArgument(std::string("jax_ops native kernel: ") + reason);
}

auto BindReduction() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .Ret<ffi::AnyBuffer>()
      .Attr<ffi::Span<const int64_t>>("shape")
      .Attr<std::string_view>("kind")
      .Attr<std::string_view>("isa");
}

ffi::Error ReduceHandler(ffi::ThreadPool threads, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> out,
                         ffi::Span<const int64_t> n, std::string_view kind_name,
                         std::string_view isa_name) {
  const InstructionSet* isa = FindInstructionSet(isa_name);
  const auto type = FindType(x.element_type());
  const auto kind = Find<std::string_view, Kind>(
      kind_name, {{"max", Kind::kMax}, {"min", Kind::kMin}, {"absmax", Kind::kAbsMax}});
  if (!isa) return Refuse("this processor does not run the named instruction set");
  if (!type) return Refuse("the input's dtype has no order");
  if (!kind) return Refuse("kind must be max, min or absmax");
  if (kind == Kind::kAbsMax && type->format != Format::kFloat) return Refuse("absmax takes floats");
  if (out->element_type() != x.element_type()) return Refuse("the result has another dtype");
  if (n.size() != 3 && n.size() != 5) return Refuse("the shape must have 3 or 5 axes");
  const Reduction r =
      n.size() == 3 ? Reduction{*type, *kind, Data(x), Data(*out), 1, 1, n[0], n[1], n[2]}
                    : Reduction{*type, *kind, Data(x), Data(*out), n[0], n[1], n[2], n[3], n[4]};
  if (!Holds(x, {r.outer, r.planes, r.middle, r.rows, r.inner})) {
    return Refuse("the input must fill the shape");
  }
  if (!Holds(*out, {r.outer, r.middle, r.inner})) {
    return Refuse("the result must fill the even axes of the shape");
  }
  if (r.planes == 0 || r.rows == 0) return Refuse("a reduced axis has length 0");
  Reduce(*isa, Share(threads), r);
  return ffi::Error::Success();
}

ffi::Error LocateHandler(ffi::ThreadPool threads, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> out,
                         ffi::Span<const int64_t> n, std::string_view kind_name,
                         std::string_view isa_name) {
  const InstructionSet* isa = FindInstructionSet(isa_name);
  const auto type = FindType(x.element_type());
  const auto kind =
      Find<std::string_view, Kind>(kind_name, {{"max", Kind::kMax}, {"min", Kind::kMin}});
  const auto index_bytes =
      Find<DataType, int>(out->element_type(), {{DataType::S32, 4}, {DataType::S64, 8}});
  if (!isa) return Refuse("this processor does not run the named instruction set");
  if (!type) return Refuse("the input's dtype has no order");
  if (!kind) return Refuse("kind must be max or min");
  if (!index_bytes) return Refuse("the result must be int32 or int64");
  if (n.size() != 3) return Refuse("the shape must have 3 axes");
  if (!Holds(x, {n[0], n[1], n[2]})) return Refuse("the input must fill the shape");
  if (!Holds(*out, {n[0], n[2]})) {
    return Refuse("the result must fill the even axes of the shape");
  }
  if (n[1] == 0) return Refuse("a reduced axis has length 0");
  if (*index_bytes == 4 && n[1] - 1 > INT32_MAX) return Refuse("int32 cannot hold every index");
  Locate(*isa, Share(threads), {*type, *kind, Data(x), Data(*out), *index_bytes, n[0], n[1], n[2]});
  return ffi::Error::Success();
}

// XLA makes one of these for each call in an executable, and destroys it with the executable.
struct LoadedRows : RowKernel {
  static inline ffi::TypeId id = {};
};
// Not a member: inside the class its type is incomplete, and deleting it would run no destructor.
constexpr ffi::TypeInfo kLoadedRowsInfo = ffi::MakeTypeInfo<LoadedRows>();

ffi::ErrorOr<std::unique_ptr<LoadedRows>> LoadRows(std::string_view image) {
  auto kernel = std::make_unique<LoadedRows>();
  if (const char* reason = kernel->Load(image)) return ffi::Unexpected(Refuse(reason));
  return kernel;
}

ffi::Error RowsHandler(ffi::ThreadPool threads, LoadedRows* kernel, ffi::RemainingArgs inputs,
                       ffi::RemainingRets results) {
  const auto& expected = kernel->buffers();
  if (inputs.size() != kernel->inputs() || inputs.size() + results.size() != expected.size()) {
    return Refuse("the kernel was made for another number of inputs or results");
  }
  std::vector<char*> data(expected.size());
  for (size_t i = 0; i < data.size(); ++i) {
    std::optional<ffi::AnyBuffer> buffer;
    if (i < inputs.size()) {
      if (auto input = inputs.get<ffi::AnyBuffer>(i)) buffer = *input;
    } else if (auto result = results.get<ffi::AnyBuffer>(i - inputs.size())) {
      buffer = **result;
    }
    if (!buffer || static_cast<int64_t>(buffer->element_type()) != expected[i].type) {
      return Refuse("a buffer has another dtype than the kernel was made for");
    }
    if (!Holds(*buffer, {expected[i].elements})) {
      return Refuse("each buffer must be as long as the kernel was made for");
    }
    data[i] = Data(*buffer);
  }
  const char* reason = kernel->Run(Share(threads), data.data());
  return reason ? Refuse(reason) : ffi::Error::Success();
}

}  // namespace
}  // namespace jax_ops

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_ops_reduce, jax_ops::ReduceHandler, jax_ops::BindReduction());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_ops_locate, jax_ops::LocateHandler, jax_ops::BindReduction());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_ops_load_rows, jax_ops::LoadRows,
                              xla::ffi::Ffi::BindInstantiate().Attr<std::string_view>("kernel"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_ops_rows, jax_ops::RowsHandler,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Ctx<xla::ffi::State<jax_ops::LoadedRows>>()
                                  .RemainingArgs()
                                  .RemainingRets());

extern "C" void* jax_ops_rows_type_id() { return &jax_ops::LoadedRows::id; }
extern "C" const void* jax_ops_rows_type_info() { return &jax_ops::kLoadedRowsInfo; }

// The name of the index-th available instruction set. Counting up from 0, null ends the list.
extern "C" const char* jax_ops_instruction_set(int index) {
  return jax_ops::AvailableInstructionSets()[index].name;
}

extern "C" int jax_ops_has_dot(const char* name) {
  const jax_ops::InstructionSet* set = jax_ops::FindInstructionSet(name);
  return set && set->has_dot;
}

#pragma GCC visibility pop
