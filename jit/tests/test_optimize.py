"""The search and its checks, with back ends that are right, wrong or slow on purpose."""

import contextlib
import copy
import dataclasses
import json
import pickle
import random
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treadle_jit as jit
from jit.tests.specimens import Block, Direct, Forces, Slow, eager_runs
from treadle_common.errors import UserError

X = torch.linspace(-1, 1, 12).reshape(3, 4)


def optimize(module, args=X, *more, backends=None, **options):
    return jit.optimize(module, args, *more, backends=backends or [Direct()], progress=False, **options)


def reasons(fast):
    return {attempt.backend: attempt.reason for attempt in jit.get_report(fast).attempts}


def assert_served(fast, eager, *args, compiled, **kwargs):
    with torch.no_grad():
        result, naps = eager_runs(lambda: fast(*args, **kwargs))
        assert_close(result, eager(*args, **kwargs))
    assert (naps == 0) == compiled


def test_result_stands_in_for_the_module_and_leaves_it_alone():
    module = nn.Sequential(block := Block(), block)
    attributes, generators = set(vars(module)), (random.getstate(), torch.get_rng_state().tolist())
    fast = optimize(module)
    assert (random.getstate(), torch.get_rng_state().tolist()) == generators
    assert set(vars(module)) == attributes
    assert type(fast) is nn.Sequential
    assert fast[0] is fast[1]
    assert fast[0].linear.weight is block.linear.weight
    assert list(fast.state_dict()) == list(module.state_dict())
    for x in (X, torch.randn(1, 4), torch.randn(50, 4), torch.randn(4, 9).T):
        assert_served(fast, module, x, compiled=True)
    for x in (torch.randn(0, 4), torch.randn(2, 3, 4)):
        assert_served(fast, module, x, compiled=False)
    for duplicate in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_served(duplicate, module, X, compiled=False)
        assert duplicate.forward.func.__self__ is duplicate


def _reusing_memory():
    kept = {}
    return lambda outputs: [kept.setdefault(out.shape, out).copy_(out) for out in outputs]


def _drifting():
    calls = iter(range(10**9))
    return lambda outputs: [out + (next(calls) > 4) for out in outputs]


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda outs: [outs[0] * 1.001], "the output differs from eager by 0.000"),
        (lambda outs: [outs[0] * torch.nan], "by inf, over the tolerance of 0.0001"),
        (lambda outs: [outs[0].double()], "has dtype torch.float64"),
        (lambda outs: [outs[0][:3]], "on [6, 4]"),
        (lambda outs: [*outs, *outs], "returns 2 tensors"),
        (_reusing_memory(), "in call 1"),
        (_drifting(), "in call 6"),
    ],
)
def test_wrong_back_end_is_turned_down(alter, reason):
    fast = optimize(Block(), backends=[Direct("wrong", alter), Direct()])
    assert jit.get_report(fast).backend == "direct"
    assert reason in reasons(fast)["wrong"]


def test_tiny_outputs_are_held_to_as_many_digits():
    module = Block()
    module.scale, module.shift = 1e-9, module.shift * 1e-9
    assert "differs" in reasons(optimize(module, backends=[Direct(alter=lambda outs: [outs[0] * 0])]))["direct"]


def test_wrong_forces_are_named_and_not_saved(tmp_path):
    wrong = Direct(alter=lambda outs: [*outs[:-1], -outs[-1]])
    fast = optimize(Forces().eval(), backends=[wrong])
    assert "the output['forces'] differs from eager" in reasons(fast)["direct"]
    with pytest.raises(jit.CompileError, match=r"nothing was saved.*forces"):
        jit.save(fast, tmp_path / "model.tjit")
    assert not (tmp_path / "model.tjit").exists()


def test_wrong_gradient_is_caught_when_gradients_are_asked_for():
    wrong = Direct("wrong", lambda outs: [2 * outs[0] - outs[0].detach()])
    module = Block()
    fast = optimize(module, backends=[wrong, Direct()], gradients=True)
    assert "the gradient of linear.weight differs" in reasons(fast)["wrong"]
    assert module.linear.weight.grad is None
    _, naps = eager_runs(lambda: fast(X).sum().backward())
    assert naps == 0
    assert_close(module.linear.weight.grad, torch.autograd.grad(module(X).sum(), module.linear.weight)[0])


def test_wrong_only_at_batch_one_loses_only_that_size():
    module = Block()
    fast = optimize(module, backends=[Direct(alter=lambda outs: [outs[0].squeeze()])])
    assert_served(fast, module, X, compiled=True)
    assert_served(fast, module, X[:1], compiled=False)


def test_slower_than_eager_is_never_returned():
    def dawdle(outputs):
        time.sleep(0.02)
        return outputs

    fast = optimize(nn.Linear(4, 4), backends=[Direct(alter=dawdle)])
    assert jit.get_report(fast).backend == "eager"
    assert "no faster" in reasons(fast)["direct"]
    assert "forward" not in vars(fast)


def test_winner_must_beat_eager_on_every_example():
    def dawdle_when_large(outputs):
        time.sleep(0.1 if len(outputs[0]) == 9 else 0)
        return outputs

    fast = optimize(Block(), check_args=[torch.ones(9, 4)], backends=[Direct(alter=dawdle_when_large)])
    assert jit.get_report(fast).backend == "eager"


def test_code_that_wins_only_without_autograd_runs_only_there():
    class SlowWithoutAutograd(Block):
        def forward(self, x):
            return self.linear(x if torch.is_grad_enabled() else self.slow(self.slow(self.slow(x))))

    served = []

    def note(outputs):
        time.sleep(0.005)
        served.append(True)
        return outputs

    module = SlowWithoutAutograd()
    fast = optimize(module, backends=[Direct(alter=note)])
    assert_served(fast, module, X, compiled=True)
    served.clear()
    fast(X)
    assert not served


def test_code_that_the_check_never_reached_does_not_pass():
    with torch.autocast("cpu"):
        assert "run eagerly" in reasons(optimize(Block()))["direct"]


def test_module_that_runs_only_without_autograd():
    module = nn.Sequential(Block(), _lambda(lambda x: torch.from_numpy(x.numpy() * 2)))
    assert_served(optimize(module), module, X, compiled=True)


def test_inference_code_still_gives_first_and_second_derivatives():
    class Pair(Block):
        def forward(self, x, y):
            return super().forward(x) * y, x.argmax(-1)

    module = Pair().double()
    fast = optimize(module, (X.double(), X.double()))

    def derivatives(model):
        x = X.double().requires_grad_()
        (first,) = torch.autograd.grad(model(x, x.sin())[0].sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), [x, module.linear.weight])

    assert eager_runs(lambda: fast(X.double(), X.double()))[1] == 0
    assert_close(derivatives(fast), derivatives(module))


@pytest.mark.parametrize(
    ("change", "compiled"),
    [
        (lambda m: m.linear.weight.data.mul_(2), True),
        (lambda m: m.load_state_dict({k: v * 3 for k, v in m.state_dict().items()}, assign=True), True),
        (lambda m: setattr(m, "shift", torch.arange(8.0)[::2]), True),
        (lambda m: setattr(m, "shift", torch.ones(1)), False),
        (lambda m: setattr(m, "scale", 5.0), False),
        (lambda m: setattr(m, "linear", nn.Identity()), False),
        (lambda m: setattr(m.linear, "bias", None), False),
        (lambda m: setattr(m.dropout.train(), "p", 1.0), False),
        (lambda m: m.linear.register_forward_hook(lambda _, args, out: -out), False),
    ],
)
def test_changes_after_optimising_are_never_ignored(change, compiled):
    module = Block()
    fast, twin = optimize(module), copy.deepcopy(module)
    assert_served(fast, twin, X, compiled=True)
    change(fast)
    change(twin)
    with contextlib.nullcontext() if compiled else pytest.warns(UserWarning, match="Block runs uncompiled"):
        assert_served(fast, twin, X, compiled=compiled)


def test_transforms_and_other_dtypes_run_eagerly():
    module = Block()
    fast = optimize(module)
    with torch.autocast("cpu"):
        assert_served(fast, module, X, compiled=False)
    assert_close(torch.func.jacfwd(fast)(X), torch.func.jacfwd(module)(X))
    assert_close(torch.export.export(fast, (X,)).module()(X), module(X))
    assert_served(fast.double(), module.double(), X.double(), compiled=False)


def test_nested_arguments_keywords_and_independent_sizes():
    class Graph(Block):
        def forward(self, data, power=1):
            return {"messages": super().forward(data["x"])[data["edges"][0]] ** power, "tag": None}

    def graph(nodes, edges):
        return {"x": torch.randn(nodes, 4), "edges": torch.randint(nodes, (2, edges))}

    module = Graph()
    fast = optimize(module, graph(5, 7), {"power": 2}, check_args=[graph(6, 11)])
    assert "float32[n0, 4], 'edges': int64[2, n1]}, power=2" in jit.get_report(fast).accepts
    assert_served(fast, module, dict(reversed(graph(20, 3).items())), power=2, compiled=True)
    assert_served(fast, module, graph(5, 7), power=3, compiled=False)


class Masked(Block):
    def forward(self, x, mask=None, power=1):
        return (super().forward(x) * mask) ** power


@pytest.mark.usefixtures("compiled_wins")
@pytest.mark.parametrize(
    ("args", "kwargs"),
    [({"x": X, "mask": X[0]}, None), ((), {"mask": X[0], "x": X}), ((X,), {"mask": X[0]}), ((X, X[0], 1), None)],
)
def test_examples_and_calls_may_be_keywords(args, kwargs):
    module = Masked()
    fast = optimize(module, args, kwargs, check_args=[{"x": X[:2], "mask": X[0, :1]}, (X, X[1])])
    assert_served(fast, module, mask=X[2], x=X, compiled=True)
    assert_served(fast, module, X, X[2, :1], power=1, compiled=True)
    assert_served(fast, module, X, X[2], 2, compiled=False)
    with pytest.raises(TypeError, match="multiple values"):
        fast(X, X[0], x=X)


@pytest.mark.usefixtures("compiled_wins")
def test_a_dict_that_works_as_the_only_argument_stays_one():
    module = _lambda(lambda x: x["x"].sin())
    assert jit.get_report(optimize(module, {"x": X}, check_args=[{"x": X[:2]}])).accepts == "({'x': float32[n0, 4]})"


def test_subtrees_are_compiled_where_the_tree_is_not_and_like_blocks_once():
    backend = Direct(refuses=nn.Softsign)
    module = nn.Sequential(Block(), nn.Sequential(nn.Softsign(), Block()), nn.Softsign())
    fast = optimize(module, backends=[backend], cache=False)
    assert backend.compiled == ["Block"]
    assert_served(fast, module, torch.randn(9, 4), compiled=True)

    report = jit.get_report(fast)
    document = json.loads(report.to_json())
    assert (document["version"], document["backend"]) == (1, "subtrees")
    inner = document["children"][1]["children"][0]
    assert (inner["path"], inner["backend"], inner["error"]) == ("1.1", "direct", 0)
    assert inner["seconds"] < inner["eager_seconds"]
    lines = str(report).splitlines()
    assert lines[1] == "│ not direct: RuntimeError: cannot take it"
    assert lines[-2].startswith("   └─ 1.1 (Block): direct, ")


def test_children_of_a_module_that_calls_autograd_stay_differentiable():
    module = Forces().eval()
    fast = optimize(module, backends=[Direct(refuses=Forces)])
    result, naps = eager_runs(lambda: fast(X))
    assert naps == 0
    assert_close(result, module(X))


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@dataclasses.dataclass
class Box:
    value: torch.Tensor


def _lambda(function):
    return type("Lambda", (nn.Module,), {"forward": lambda self, x: function(x)})()


def _hooked():
    module = nn.Tanh()
    module.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (nn.Dropout, "random numbers"),
        (lambda: nn.BatchNorm1d(4), "may change '1.num_batches_tracked'"),
        (Counter, "may change '1.calls'"),
        (_hooked, "'1' has hooks"),
        (lambda: _lambda(Box), "returns a Box"),
        (lambda: _lambda(lambda x: (x, x.sum().item())), "Python values that change"),
        (lambda: _lambda(lambda x: x * torch.nan), "no finite number"),
        (lambda: _lambda(nn.Linear(4, 4)), "held outside its tree"),
    ],
)
def test_side_effects_stay_in_python(make, note):
    module = nn.Sequential(Block(), make())
    state = copy.deepcopy(module.state_dict())
    report = jit.get_report(optimize(module))
    assert note in report.note
    assert (report.backend, report.children[0].backend) == ("subtrees", "direct")
    assert_close(module.state_dict(), state)


def test_example_is_not_written_to():
    x = X.clone()
    fast = optimize(nn.Sequential(nn.ReLU(inplace=True), Slow()), x)
    assert "writes to its arguments" in jit.get_report(fast).note
    assert_close(x, X)


def test_budget_stops_further_compilers():
    class Tardy(Direct):
        def compile(self, job):
            time.sleep(1)
            return super().compile(job)

    costly = Direct("costly")
    costly.least_seconds = 1000
    assert "budget of 300 s" in reasons(optimize(Block(), backends=[costly, Direct()]))["costly"]
    assert "budget of 1 s" in reasons(optimize(Block(), backends=[Tardy("tardy"), Direct()], budget=1))["direct"]


def test_choice_is_remembered_until_code_shape_or_attributes_change(tmp_path):
    def remembered(module, x=X):
        loser = Direct("loser", lambda outs: [-outs[0]])
        report = jit.get_report(optimize(module, x, backends=[loser, Direct()]))
        assert report.backend == "direct"
        assert bool(loser.compiled) != report.remembered
        return report.remembered

    def calling(source):
        namespace = {"__name__": "model", "Block": Block}
        exec(f"{source}\nclass Model(Block):\n def forward(self, x): return finish(super().forward(x))", namespace)
        return namespace["Model"]()

    assert [remembered(Block()), remembered(Block()), remembered(Block(), X[:2])] == [False, True, False]
    rescaled = Block()
    rescaled.scale = 3.0
    assert not remembered(rescaled)
    sources = ["def finish(x): return x + 1"] * 2 + ["def finish(x): return x + 2"]
    assert [remembered(calling(source)) for source in sources] == [False, True, False]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:40])
    assert not remembered(Block())


def test_remembered_choice_is_checked_again():
    optimize(Block())
    assert "differs" in reasons(optimize(Block(), backends=[Direct(alter=lambda outs: [-outs[0]])]))["direct"]


def test_unwritable_cache_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot remember"):
        assert jit.get_report(optimize(Block(), cache=tmp_path / "file")).backend == "direct"


def test_registered_back_end_is_chosen_by_name(monkeypatch):
    from treadle_jit.backends import registry

    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))
    jit.register_backend(Direct("mine"))
    assert jit.get_report(optimize(Block(), backends=["mine"])).backend == "mine"
    with pytest.raises(UserError, match="taken"):
        jit.register_backend(Direct("mine"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optimize(Block(), torch.ones(3, 5)), "Block fails on the example"),
        (lambda: optimize(torch.tanh), "takes an uncompiled torch.nn.Module"),
        (lambda: optimize(Block(), backends=["tvm"]), "unknown back end 'tvm'"),
        (lambda: optimize(Block(), budget=float("nan")), "budget must be"),
        (lambda: optimize(Block(), check_args=[X.double()]), "may differ from example_args only"),
        (lambda: optimize(Block(), check_args=[{"y": X}]), r"check_args\[0\], the call lacks 'x'"),
        (lambda: optimize(Block(), check_args={"x": X}), "is a list of calls"),
        (lambda: optimize(Block(), libraries=["missing.so"]), "cannot load the library missing.so"),
        (lambda: jit.get_report(Block()), "that treadle_jit.optimize returned"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(UserError, match=message):
        call()
