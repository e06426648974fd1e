// Joins the generated dispatchers to Static Runtime, and decides for each run which form of an operator is right.
#include "dispatch.h"

#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/jit/runtime/static/ops.h>

#include <atomic>
#include <memory>
#include <utility>

namespace treadle {

using torch::jit::Node;
using torch::jit::ProcessedNode;
using torch::jit::SROperator;
using torch::jit::SROperatorFunctor;

at::IntArrayRef IntList::ref() const { return items; }
at::OptionalIntArrayRef IntList::optional() const { return present ? at::OptionalIntArrayRef(ref()) : std::nullopt; }
c10::SymIntArrayRef IntList::sym() const { return c10::fromIntArrayRefSlow(items); }
at::OptionalSymIntArrayRef IntList::optional_sym() const {
  return present ? at::OptionalSymIntArrayRef(sym()) : std::nullopt;
}
at::ArrayRef<double> FloatList::ref() const { return items; }
std::optional<at::ArrayRef<double>> FloatList::optional() const {
  return present ? std::optional(ref()) : std::nullopt;
}

template <typename T>
T Call::get(int index) const {
  return node_->Input(index).to<T>();
}

#define TREADLE_ARGUMENT_TYPE(T)      \
  template T Call::get<T>(int) const; \
  template std::optional<T> Call::get<std::optional<T>>(int) const;
TREADLE_ARGUMENT_TYPE(at::Device)
TREADLE_ARGUMENT_TYPE(at::Layout)
TREADLE_ARGUMENT_TYPE(at::MemoryFormat)
TREADLE_ARGUMENT_TYPE(at::Scalar)
TREADLE_ARGUMENT_TYPE(at::ScalarType)
TREADLE_ARGUMENT_TYPE(at::Tensor)
TREADLE_ARGUMENT_TYPE(bool)
TREADLE_ARGUMENT_TYPE(double)
TREADLE_ARGUMENT_TYPE(int64_t)
TREADLE_ARGUMENT_TYPE(std::string_view)
#undef TREADLE_ARGUMENT_TYPE

const at::Tensor& Call::tensor(int index) const { return node_->Input(index).toTensor(); }

IntList Call::ints(int index) const {
  const c10::IValue& value = node_->Input(index);
  return value.isNone() ? IntList{{}, false} : IntList{value.toDimVector(), true};
}

FloatList Call::floats(int index) const {
  const c10::IValue& value = node_->Input(index);
  return value.isNone() ? FloatList{{}, false} : FloatList{value.toDoubleVector(), true};
}

TensorList Call::tensors(int index) const {
  TensorList list;
  for (const c10::IValue& item : node_->Input(index).toListRef()) list.items.push_back(item.toTensor());
  return list;
}

at::Tensor& Call::kept(int index) const {
  at::Tensor& output = node_->Output(index).toTensor();
  torch::jit::fastResizeToZero(output);
  return output;
}

void Call::returns(at::Tensor&& result, int index) const { node_->Output(index) = std::move(result); }
void Call::returns(std::vector<at::Tensor>&& result) const { node_->Output(0) = std::move(result); }

// The functor of an operator that a Treadle library has registered. c10's registry ends the process on a second entry
// of the same priority, so a later library adds to this one. Libraries of different releases meet here: never change
// it.
struct SharedFunctor : SROperatorFunctor {
  virtual void Prepend(std::function<SROperator(Node*)> generate) = 0;
};

namespace {

thread_local const char* last_direct_call = nullptr;

// Whether a CPU kernel may read the tensor as it is: not sparse, quantised, lazily conjugated or a subclass.
bool IsPlain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kUnusedInInference =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
  return (tensor.key_set() - kUnusedInInference) == kCpu;
}

bool HasContiguousInputs(const ProcessedNode& node) {
  for (uint32_t index = 0; index < node.num_inputs(); ++index) {
    if (node.Input(index).isTensor() && !node.Input(index).toTensor().is_contiguous()) return false;
  }
  return true;
}

// A digest of all that decides the dtypes of an operator's results.
class TypeDigest {
 public:
  void Add(uint64_t word) { value_ = (value_ ^ word) * 0x9E3779B97F4A7C15 + (value_ >> 32); }

  void AddTensor(const at::Tensor& tensor) {
    direct_ = direct_ && IsPlain(tensor);
    // A tensor with no dimensions counts for less in type promotion.
    if (direct_) Add(static_cast<uint64_t>(tensor.scalar_type()) << 1 | (tensor.dim() == 0));
  }

  void AddArgument(const c10::IValue& value, bool is_enum) {
    if (value.isTensor()) {
      AddTensor(value.toTensor());
    } else if (value.isInt()) {
      Add(is_enum ? 0x200 + value.toInt() : 0x100);
    } else if (value.isBool()) {
      Add(0x101 + value.toBool());
    } else if (value.isTensorList()) {
      for (const c10::IValue& item : value.toListRef()) AddTensor(item.toTensor());
      Add(0x103);
    } else if (value.isDevice()) {
      Add(0x300 + static_cast<uint64_t>(value.toDevice().type()));
    } else {
      Add(0x104 + value.isNone() + 2 * value.isComplexDouble());
    }
  }

  void AddOutputs(const ProcessedNode& node) {
    for (const c10::IValue& output : node.outputs()) {
      direct_ = direct_ && output.isTensor() && IsPlain(output.toTensor());
      if (direct_) Add(static_cast<uint64_t>(output.toTensor().scalar_type()));
    }
  }

  bool allows_direct() const { return direct_; }
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 1;
  bool direct_ = true;
};

// After each run the memory planner takes the storage from under an out variant's results. Some functional forms
// return their input, or a view of it, and the caller must not lose that.
void GiveOwnStorage(ProcessedNode& node) {
  for (uint32_t index = 0; index < node.num_outputs(); ++index) {
    at::Tensor& output = node.Output(index).toTensor();
    TORCH_CHECK(output.defined() && output.is_cpu() && output.has_storage(), node.node()->kind().toQualString(),
                " gave a result that is not a dense CPU tensor, which Static Runtime's memory planner cannot hold");
    const bool shared = output.use_count() > 1 || output.storage().use_count() > 1;
    if (shared || !output.storage().resizable() || output.is_conj() || output.is_neg()) output = output.clone();
  }
}

// One node of one graph. All the runtimes of a module share it, on any threads.
class Site {
 public:
  Site(const Overload& overload, const Node& node) : overload_(overload) {
    for (uint32_t index = 0; index < node.inputs().size(); ++index) {
      const torch::jit::Value* input = node.input(index);
      const bool holds_tensors = input->type()->isSubtypeOf(*c10::TensorType::get()) ||
                                 input->type()->isSubtypeOf(*c10::ListType::ofTensors());
      if (!holds_tensors && input->node()->kind() == c10::prim::Constant) continue;
      c10::TypePtr type = node.schema().arguments()[index].real_type();
      if (const auto* optional = type->castRaw<c10::OptionalType>()) type = optional->getElementType();
      const bool is_enum = type->kind() == c10::TypeKind::ScalarTypeType || type->kind() == c10::TypeKind::LayoutType;
      varying_.push_back({index, is_enum});
    }
  }

  // An out form casts to whatever dtype its output has, so it runs only on a combination of argument types and output
  // dtypes that the functional form has been seen to give.
  void RunOutVariant(ProcessedNode* node) {
    TypeDigest arguments = DigestArguments(*node);
    arguments.Add(static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()));
    const bool autocast = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
    TypeDigest before = arguments;
    before.AddOutputs(*node);
    const bool seen = before.allows_direct() && !autocast && before.value() == seen_.load(std::memory_order_relaxed);
    if (seen && overload_.direct && (!overload_.needs_contiguous || HasContiguousInputs(*node))) return RunDirect(node);
    overload_.general(Call(node));
    GiveOwnStorage(*node);
    TypeDigest after = arguments;
    after.AddOutputs(*node);
    // Read first: a node whose result leaves the graph comes here on every run, perhaps from many threads.
    if (after.allows_direct() && !autocast && after.value() != seen_.load(std::memory_order_relaxed)) {
      seen_.store(after.value(), std::memory_order_relaxed);
    }
  }

  void RunView(ProcessedNode* node) const {
    DigestArguments(*node).allows_direct() ? RunDirect(node) : overload_.general(Call(node));
  }

 private:
  struct Argument {
    uint32_t index;
    bool is_enum;
  };

  TypeDigest DigestArguments(const ProcessedNode& node) const {
    TypeDigest digest;
    for (const auto& [index, is_enum] : varying_) digest.AddArgument(node.Input(index), is_enum);
    return digest;
  }

  void RunDirect(ProcessedNode* node) const {
    last_direct_call = overload_.name;
    overload_.direct(Call(node));
  }

  const Overload overload_;
  c10::SmallVector<Argument, 4> varying_;
  std::atomic<uint64_t> seen_ = 0;
};

SROperator Bind(Kind kind, const std::vector<Overload>& overloads, Node* node) {
  // The schema that the interpreter would choose. Matching by argument types could find another overload.
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr || schema->returns().size() != node->outputs().size()) return nullptr;
  const std::string name = c10::toString(schema->operator_name());
  for (const Overload& overload : overloads) {
    if (name != overload.name) continue;
    auto site = std::make_shared<Site>(overload, *node);
    if (kind == Kind::kView) return [site](ProcessedNode* processed) { site->RunView(processed); };
    return [site](ProcessedNode* processed) { site->RunOutVariant(processed); };
  }
  return nullptr;
}

// Asks each library in turn, the latest first and torch's own last.
class Chain final : public SharedFunctor {
 public:
  SROperator Generate(Node* node) override {
    for (const auto& generate : *links_) {
      if (SROperator operation = generate(node)) return operation;
    }
    return nullptr;
  }

  void Prepend(std::function<SROperator(Node*)> generate) override {
    links_->insert(links_->begin(), std::move(generate));
  }

 private:
  using Links = std::vector<std::function<SROperator(Node*)>>;
  // The registry hands out a copy for each node.
  std::shared_ptr<Links> links_ = std::make_shared<Links>();
};

}  // namespace

Registration::Registration(Kind kind, const char* name, std::initializer_list<Overload> overloads) {
  auto* registry = kind == Kind::kView ? torch::jit::SRNativeOperatorRegistry() : torch::jit::SROperatorRegistry();
  auto generate = [kind, overloads = std::vector(overloads)](Node* node) { return Bind(kind, overloads, node); };
  const std::shared_ptr<SROperatorFunctor> earlier = registry->Create(name);
  if (auto* shared = dynamic_cast<SharedFunctor*>(earlier.get())) {
    shared->Prepend(generate);
    return;
  }
  Chain chain;
  if (earlier) chain.Prepend([earlier](Node* node) { return earlier->Generate(node); });
  chain.Prepend(generate);
  registry->Register(name, [chain] { return std::make_unique<Chain>(chain); }, c10::REGISTRY_PREFERRED);
}

}  // namespace treadle

// For tests: the overload whose direct form last ran on this thread, or null if none has since the last question.
extern "C" C10_EXPORT const char* treadle_take_last_direct_call() {
  return std::exchange(treadle::last_direct_call, nullptr);
}
