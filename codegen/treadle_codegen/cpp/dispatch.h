// What a generated dispatcher needs. It leaves out the JIT's headers, which take longer to compile than all the
// dispatchers together.
#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>

#include <initializer_list>
#include <optional>
#include <tuple>
#include <vector>

namespace torch::jit {
class ProcessedNode;
}

namespace treadle {

// A list argument, copied out of its boxed form. The views last as long as the call that they are passed to.
struct IntList {
  at::IntArrayRef ref() const;
  at::OptionalIntArrayRef optional() const;
  c10::SymIntArrayRef sym() const;
  at::OptionalSymIntArrayRef optional_sym() const;

  c10::DimVector items;
  bool present;
};

struct FloatList {
  at::ArrayRef<double> ref() const;
  std::optional<at::ArrayRef<double>> optional() const;

  std::vector<double> items;
  bool present;
};

struct TensorList {
  at::TensorList ref() const { return items; }

  c10::SmallVector<at::Tensor, 4> items;
};

// One run of one node: its arguments by position, and its outputs.
class Call {
 public:
  explicit Call(torch::jit::ProcessedNode* node) : node_(node) {}

  template <typename T>
  T get(int index) const;
  const at::Tensor& tensor(int index) const;
  IntList ints(int index) const;
  FloatList floats(int index) const;
  TensorList tensors(int index) const;

  // The output of the run before, emptied so that the kernel may resize it within its storage.
  at::Tensor& kept(int index) const;

  void returns(at::Tensor&& result, int index = 0) const;
  void returns(std::vector<at::Tensor>&& result) const;
  template <typename... Tensors>
  void returns(std::tuple<Tensors...>&& results) const {
    int index = 0;
    std::apply([&](auto&... result) { (returns(std::move(result), index++), ...); }, results);
  }

 private:
  torch::jit::ProcessedNode* node_;
};

struct Overload {
  const char* name;
  // The functional form, through torch's dispatcher: right for every input.
  void (*general)(Call);
  // The CPU kernel itself, which for an out variant writes into the kept outputs. Null if that is never right.
  void (*direct)(Call);
  // Whether `direct` is right for contiguous tensors only.
  bool needs_contiguous = false;
};

enum class Kind { kOutVariant, kView };

// Puts an operator's overloads in front of whatever Static Runtime had for it.
struct Registration {
  Registration(Kind kind, const char* name, std::initializer_list<Overload> overloads);
};

}  // namespace treadle
