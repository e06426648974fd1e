"""Scripted models on the real library. Bazel hands over the one it built; plain pytest builds one."""

import os

import pytest
import torch

from treadle_codegen import static_runtime
from treadle_common.errors import UserError


def newly_covered(x):
    values, indices = x.topk(3, dim=1)
    ordered, _ = values.sort(dim=0)
    return (ordered.amax(dim=[1]) + indices.max(dim=1)[0]).logcumsumexp(0)


def torch_handles_these(x):
    """sub.Scalar and the whole-tensor sum are not ours, though other overloads of those names are."""
    return ((x - 3).tanh().sum() / x.prod()).sigmoid()


def static(function):
    return torch._C._jit_to_static_module(torch.jit.script(function).graph)


def nodes_without_out_variant(function):
    metrics = static(function).benchmark_individual_ops([torch.rand(4, 6) + 1], {}, 1, 1)
    return metrics.total_nodes_count - metrics.out_nodes_count


@pytest.fixture(scope="module", autouse=True)
def stock():
    """Loads the library, and returns how torch fared without it."""
    before = {function: nodes_without_out_variant(function) for function in (newly_covered, torch_handles_these)}
    torch.ops.load_library(os.environ.get("TREADLE_STATIC_RUNTIME_LIBRARY") or str(static_runtime.build()))
    torch.manual_seed(0)
    return before


def assert_agrees(function, *calls):
    module = static(function)
    for arguments in calls:
        for _ in range(3):
            torch.testing.assert_close(module(*arguments), function(*arguments))


def test_a_scripted_model_gains_out_variants_and_agrees_with_eager(stock):
    assert stock[newly_covered] >= 4
    assert nodes_without_out_variant(newly_covered) == 0
    assert_agrees(newly_covered, *[(torch.randn(rows, 7),) for rows in (2, 50, 0, 3)])


def test_torchs_own_dispatchers_keep_their_overloads(stock):
    assert nodes_without_out_variant(torch_handles_these) == stock[torch_handles_these] == 0
    assert_agrees(torch_handles_these, (torch.rand(4, 6) + 1,))


SQUARE = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) + torch.eye(4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cholesky_solve", (SQUARE, SQUARE)),
        ("diff", (SQUARE.t(), 0)),
        ("kron", (SQUARE.t(), SQUARE.t())),
        ("linalg_matrix_power", (SQUARE, -1)),
        ("linalg_tensorinv", (SQUARE, 1)),
        ("matrix_power", (SQUARE, -1)),
        ("nanquantile", (SQUARE, torch.tensor([0.2, 0.7]), 1)),
        ("quantile", (SQUARE, torch.tensor([0.2, 0.7]), 1)),
        ("special_ndtr", (SQUARE.t(),)),
        ("take", (SQUARE, torch.arange(16).view(4, 4).t())),
    ],
)
def test_an_out_form_that_gives_other_strides_is_not_called(name, arguments):
    operator = getattr(torch.ops.aten, name)
    expected = operator(*arguments)
    assert operator(*arguments, out=torch.empty(0)).stride() != expected.stride(), "torch has mended this out form"
    tensors = tuple(each for each in arguments if isinstance(each, torch.Tensor))
    # The product keeps the strides, and makes the operator's result one that the planner manages.
    traced = torch.jit.trace(lambda *inputs: operator(*inputs, *arguments[len(tensors) :]).mul(1), tensors)
    module = torch._C._jit_to_static_module(traced.graph)
    for _ in range(3):
        torch.testing.assert_close(module(*tensors), expected, check_stride=True)


def test_results_follow_the_types_of_each_call():
    def model(x, y, dtype: int):
        return torch.fmax(x, y).flip(0), x.cumsum(0, dtype=dtype).flip(0)

    module = static(model)
    x = torch.rand(5)
    # The second and third differ only in that a tensor with no dimensions does not promote.
    for y, dtype, number in [(x, torch.float32, 6), (x.double(), torch.float32, 6), (x.double()[0], torch.float64, 7)]:
        for _ in range(3):
            torch.testing.assert_close(module(x, y, number), model(x, y, dtype))


def test_results_follow_autocast():
    def model(x):
        return torch.mm(x, x).flip(0)

    module, x = static(model), torch.rand(4, 4)
    for enabled in (False, False, True, True, False):
        with torch.autocast("cpu", enabled=enabled):
            torch.testing.assert_close(module(x), model(x))


def test_an_operator_that_returns_its_input_does_not_cost_the_caller_its_storage():
    def model(x):
        return x.conj_physical().flip(0)

    x = torch.arange(6.0)
    assert_agrees(model, (x,))
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_lazily_conjugated_input_does_not_reach_the_kernel():
    def model(x):
        return x.cumsum(0).flip(0)

    x = torch.randn(5, dtype=torch.complex64)
    assert_agrees(model, (x,), (x.conj(),), (x,))


def test_a_returned_result_is_not_overwritten_when_its_sibling_is_kept():
    def model(x):
        values, indices = x.sort()
        return indices, values.flip(0)

    module, inputs = static(model), [torch.randn(9) for _ in range(4)]
    torch.testing.assert_close([module(x) for x in inputs], [model(x) for x in inputs])


def test_a_module_works_after_a_run_that_failed():
    module, x = static(newly_covered), torch.randn(4, 5)
    module(x)
    with pytest.raises(RuntimeError, match="out of range"):
        module(torch.randn(4, 2))
    torch.testing.assert_close(module(x), newly_covered(x))


def test_a_sparse_result_is_an_error_and_not_a_crash():
    def model(x):
        return x.deg2rad().to_dense()

    with pytest.raises(RuntimeError, match="not a dense CPU tensor"):
        static(model)(torch.eye(3).to_sparse())


def test_one_call_builds_and_loads_a_second_library_beside_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    scripted = torch.jit.script(newly_covered)
    library = static_runtime.load(model=scripted, only=["mul"])
    assert str(library) in torch.ops.loaded_libraries
    assert b"aten::topk" in library.read_bytes()
    assert b"aten::gelu" not in library.read_bytes()
    assert nodes_without_out_variant(newly_covered) == nodes_without_out_variant(torch_handles_these) == 0
    assert_agrees(newly_covered, (torch.randn(4, 5),))

    built = library.stat().st_mtime_ns
    assert static_runtime.build(model=scripted, only=["mul"]).stat().st_mtime_ns == built


def test_a_model_that_is_not_scripted_is_refused():
    with pytest.raises(UserError, match="Linear has no TorchScript"):
        static_runtime.build(model=torch.nn.Linear(2, 2))
