// Runs one operator in Static Runtime and in the JIT interpreter, and compares.
#include <ATen/Context.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>
#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/csrc/jit/ir/irparser.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/static/memory_planner.h>

#include <cstring>

extern "C" const char* treadle_take_last_direct_call();

namespace treadle::test {

using torch::jit::Stack;
using Tensors = std::vector<at::Tensor>;

constexpr int64_t kSmall = 4;
constexpr int64_t kLarge = 12;

// Set while Static Runtime runs a graph for the second time or later.
torch::jit::MemoryPlanner* planner = nullptr;
int outputs_outside_plan = 0;

// Stands after the operator under test, which makes that one's results intermediates that the planner keeps.
void Observe(Stack& stack) {
  const at::Tensor output = torch::jit::pop(stack).toTensor();
  stack.emplace_back(output.clone());
  if (planner == nullptr || output.numel() == 0) return;
  if (planner->overlapWithInternalBuffer(output.data_ptr())) {
    // A kernel that wrote nothing next time must not find the right answer lying there.
    std::memset(output.storage().mutable_data(), 0xFF, output.storage().nbytes());
  } else {
    ++outputs_outside_plan;
  }
}

const torch::jit::RegisterOperators kObserve({torch::jit::Operator("treadle_test::observe(Tensor output) -> Tensor",
                                                                   Observe, c10::AliasAnalysisKind::FROM_SCHEMA)});

// An out form that resizes an output which is not empty would warn users on every run.
struct ResizeWarningsFail : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    EXPECT_EQ(warning.msg().find("was resized"), std::string::npos) << warning.msg();
  }
};

Tensors Flatten(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (!value.isTuple() && !value.isList()) continue;
    const Tensors inner = Flatten(value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef());
    tensors.insert(tensors.end(), inner.begin(), inner.end());
  }
  return tensors;
}

using Change = at::Tensor (*)(const at::Tensor&);

Stack Changed(Stack arguments, Change change) {
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      argument = change(argument.toTensor());
    } else if (argument.isTensorList()) {
      Tensors items = argument.toTensorVector();
      for (at::Tensor& item : items) item = change(item);
      argument = items;
    }
  }
  return arguments;
}

const std::pair<const char*, Change> kChanges[] = {
    {"float64", [](const at::Tensor& x) { return x.is_floating_point() ? x.to(at::kDouble) : x; }},
    {"int64",
     [](const at::Tensor& x) { return x.is_floating_point() ? x.to(at::kDouble).mul(4).ceil().to(at::kLong) : x; }},
    {"transposed", [](const at::Tensor& x) { return x.dim() < 2 ? x : x.mT().contiguous().mT(); }},
    {"channels last",
     [](const at::Tensor& x) { return x.dim() == 4 ? x.contiguous(at::MemoryFormat::ChannelsLast) : x; }},
};

void ExpectSame(const Tensors& actual, const Tensors& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t index = 0; index < actual.size(); ++index) {
    SCOPED_TRACE(c10::str("output ", index));
    const at::Tensor &ours = actual[index], &theirs = expected[index];
    ASSERT_EQ(ours.scalar_type(), theirs.scalar_type());
    ASSERT_EQ(ours.sizes().vec(), theirs.sizes().vec());
    // A later `view` works or fails by the strides.
    for (int64_t dim = 0; dim < ours.dim() && ours.numel() > 0; ++dim) {
      if (ours.size(dim) > 1) {
        ASSERT_EQ(ours.stride(dim), theirs.stride(dim)) << "the strides differ";
      }
    }
    const bool inexact = ours.is_floating_point() || ours.is_complex();
    EXPECT_TRUE(inexact ? ours.allclose(theirs, 1e-5, 1e-6, /*equal_nan=*/true) : ours.equal(theirs))
        << "the values differ";
  }
}

class Case {
 public:
  // `ir` is a graph round the overload `name`. `script` defines `inputs(N)`, which makes its arguments at size N.
  Case(const char* name, const char* ir, const char* script)
      : name_(name), script_(std::make_shared<torch::jit::CompilationUnit>(script)) {
    at::manual_seed(0);
    torch::jit::parseIR(ir, graph_.get());
    module_.emplace(graph_->copy());
  }

  void CheckOutVariant() {
    // The planner sizes each run's memory by the runs before, so the first run at a larger size allocates.
    const std::pair<int64_t, bool> runs[] = {
        {kSmall, false}, {kSmall, true}, {kLarge, false}, {kLarge, true}, {kSmall, true}};
    for (const auto& [size, reuses] : runs) {
      SCOPED_TRACE(c10::str("size ", size));
      const bool first = module_->runtime().get_memory_planner() == nullptr;
      const Stack arguments = Inputs(size);
      const Tensors expected = Reference(arguments);
      ExpectSame(RunStatic(arguments), expected);
      EXPECT_STREQ(treadle_take_last_direct_call(), first ? nullptr : name_) << "our out variant did not run";
      EXPECT_FALSE(reuses && outputs_outside_plan > 0) << "the output's storage was not reused";
    }
    CheckOtherInputs();
  }

  // For an operator whose out form is not to be called.
  void CheckFunctional() {
    for (const int64_t size : {kSmall, kSmall, kLarge, kLarge}) {
      SCOPED_TRACE(c10::str("size ", size));
      const Stack arguments = Inputs(size);
      ExpectSame(RunStatic(arguments), Reference(arguments));
      EXPECT_STREQ(treadle_take_last_direct_call(), nullptr) << "an out variant ran";
    }
    CheckOtherInputs();
  }

  void CheckView() {
    for (const int64_t size : {kSmall, kLarge}) {
      SCOPED_TRACE(c10::str("size ", size));
      const Stack arguments = Inputs(size);
      const Tensors expected = Reference(arguments);
      const Tensors actual = RunStatic(arguments);
      ASSERT_NO_FATAL_FAILURE(ExpectSame(actual, expected));
      EXPECT_STREQ(treadle_take_last_direct_call(), name_) << "our view did not run";
      const at::Tensor& base = arguments[0].toTensor();
      EXPECT_EQ(actual[0].is_alias_of(base), expected[0].is_alias_of(base)) << "the input's storage is not shared";
    }
    CheckOtherInputs();
  }

 private:
  Stack Inputs(int64_t size) { return script_->get_function("inputs")({size}).toTupleRef().elements().vec(); }

  Tensors Interpret(Stack stack) {
    torch::jit::InterpreterState(torch::jit::Code(graph_, name_)).run(stack);
    return Flatten(stack);
  }

  Tensors Reference(const Stack& arguments) {
    const Tensors expected = Interpret(arguments);
    EXPECT_GT(expected.at(0).numel(), 0) << "an empty result proves nothing";
    for (const at::Tensor& tensor : expected) {
      EXPECT_TRUE(tensor.isfinite().all().item<bool>()) << "the inputs lie outside the operator's domain";
    }
    return expected;
  }

  Tensors RunStatic(const Stack& arguments) {
    const Tensors before = Flatten(Changed(arguments, [](const at::Tensor& x) { return x.clone(); }));
    treadle_take_last_direct_call();
    outputs_outside_plan = 0;
    // overlapWithInternalBuffer only reads, but is not marked so.
    planner = const_cast<torch::jit::MemoryPlanner*>(module_->runtime().get_memory_planner());
    const auto stop_observing = c10::make_scope_exit([] { planner = nullptr; });
    const c10::IValue result = (*module_)(arguments);
    const Tensors after = Flatten(arguments);
    for (size_t index = 0; index < after.size(); ++index) {
      // Widened, because float8 has no comparison.
      const at::Tensor now = after[index].to(at::kComplexDouble), then = before[index].to(at::kComplexDouble);
      EXPECT_TRUE(now.allclose(then, 0, 0, /*equal_nan=*/true)) << "an input was changed";
    }
    return Flatten(result);
  }

  // What was kept for one dtype or layout must not show in the results for another.
  void CheckOtherInputs() {
    for (const auto& [label, change] : kChanges) {
      SCOPED_TRACE(label);
      for (int run = 0; run < 2; ++run) {
        const Stack arguments = Changed(Inputs(kSmall), change);
        Tensors expected;
        try {
          expected = Interpret(arguments);
        } catch (const std::exception&) {
          break;  // The operator does not take such inputs.
        }
        ExpectSame(RunStatic(arguments), expected);
      }
    }
  }

  c10::InferenceMode inference_;
  ResizeWarningsFail warnings_;
  c10::WarningUtils::WarningHandlerGuard handling_{&warnings_};
  const char* name_;
  std::shared_ptr<torch::jit::CompilationUnit> script_;
  std::shared_ptr<torch::jit::Graph> graph_ = std::make_shared<torch::jit::Graph>();
  std::optional<torch::jit::StaticModule> module_;
};

void CheckOutVariant(const char* name, const char* ir, const char* script) { Case(name, ir, script).CheckOutVariant(); }
void CheckFunctional(const char* name, const char* ir, const char* script) { Case(name, ir, script).CheckFunctional(); }
void CheckView(const char* name, const char* ir, const char* script) { Case(name, ir, script).CheckView(); }

}  // namespace treadle::test
