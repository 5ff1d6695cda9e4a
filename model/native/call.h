// A handler's view of one FFI call. It hands out buffers in order, and only after checking their type and shape.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace jitney {

namespace ffi = xla::ffi;

constexpr int64_t kAny = -1;
constexpr int64_t kLibmWeight = 32;  // a call of the C library's exp or cos, in values of a plain pass
using Shape = std::initializer_list<int64_t>;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <typename T>
struct Array {
  T* data;
  const int64_t* shape;
  int64_t size;

  T& operator[](int64_t index) const { return data[index]; }
};

template <typename T>
Array<T> checked(const ffi::AnyBuffer& buffer, ffi::DataType type, Shape shape) {
  auto found = buffer.dimensions();
  require(buffer.element_type() == type, "a buffer has the wrong type");
  require(std::equal(shape.begin(), shape.end(), found.begin(), found.end(),
                     [](int64_t want, int64_t have) { return want == kAny || want == have; }),
          "a buffer has the wrong shape");
  return {static_cast<T*>(buffer.untyped_data()), found.begin(), static_cast<int64_t>(buffer.element_count())};
}

class Call {
 public:
  Call(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, ffi::Dictionary attributes)
      : inputs_(inputs), outputs_(outputs), attributes_(attributes), threads_(integer("threads")),
        kernels_(kernels_for(integer("isa"))) {
    require(kernels_, "this processor lacks the instruction set");
  }

  int threads() const { return threads_; }
  const Kernels& kernels() const { return *kernels_; }

  template <typename T>
  T attribute(const char* name) const { return present(attributes_.get<T>(name)); }
  int64_t integer(const char* name) const { return attribute<int64_t>(name); }
  float real(const char* name) const { return attribute<float>(name); }
  Activation activation() const {
    const int64_t index = integer("activation");
    require(index >= kIdentity && index <= kRelu, "the activation is unknown");
    return static_cast<Activation>(index);
  }

  ffi::AnyBuffer any_input() { return present(inputs_.get<ffi::AnyBuffer>(next_input_++)); }
  ffi::AnyBuffer any_output() { return *present(outputs_.get<ffi::AnyBuffer>(next_output_++)); }

  template <ffi::DataType type>
  auto input(Shape shape) { return checked<const ffi::NativeType<type>>(any_input(), type, shape); }

  template <ffi::DataType type>
  auto output(Shape shape) { return checked<ffi::NativeType<type>>(any_output(), type, shape); }

  // An empty buffer stands for an input that is left out; its data is null.
  template <ffi::DataType type>
  auto optional(Shape shape) {
    using T = const ffi::NativeType<type>;
    ffi::AnyBuffer buffer = any_input();
    return buffer.element_count() ? checked<T>(buffer, type, shape) : Array<T>{nullptr, nullptr, 0};
  }

  // Calls `body(token)` for each live token, and zeroes the others' part of `out`. An output costs as much as
  // `weight` values of a plain pass.
  template <typename T, typename Body>
  void for_tokens(const Array<const bool>& live, const Array<T>& out, const Body& body, int64_t weight = 1) const {
    const int64_t each = live.size ? out.size / live.size : 0;
    parallel_for(threads_for(threads_, out.size * weight), live.size, [&](int64_t token) {
      if (live[token]) body(token);
      else std::fill_n(out.data + token * each, each, T{});
    });
  }

 private:
  template <typename T>
  static T present(ffi::ErrorOr<T> found) {
    if (!found.has_value()) throw std::invalid_argument(found.error().message());
    return *found;
  }

  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  ffi::Dictionary attributes_;
  int threads_;
  const Kernels* kernels_;
  size_t next_input_ = 0, next_output_ = 0;
};

template <void (*operation)(Call&)>
ffi::Error handle(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, ffi::Dictionary attributes) {
  try {
    FlushDenormals flush;
    Call call(inputs, outputs, attributes);
    operation(call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jitney's native kernels: ") + error.what());
  }
}

}  // namespace jitney

// Exports `void name(Call&)` as the FFI handler `jitney_name`.
#define JITNEY_OPERATION(name)                                                                     \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* jitney_##name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jitney_##name, jitney::handle<jitney::name>,                       \
                                xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs())
