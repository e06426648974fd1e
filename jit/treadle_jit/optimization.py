"""`optimize`, and what is known about the modules that it has returned."""

import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from treadle_common.errors import UserError
from treadle_jit import examples, memory, tree
from treadle_jit.arguments import Call, Parameters
from treadle_jit.backends import registry
from treadle_jit.backends.interface import Backend
from treadle_jit.errors import summary
from treadle_jit.examples import CONSTANT_TYPES
from treadle_jit.function import tensors_in
from treadle_jit.job import Checks, Job
from treadle_jit.report import Report
from treadle_jit.search import Plan, Search
from treadle_jit.signature import TensorType

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Record:
    job: Job
    plan: Plan
    backends: Sequence[Backend]
    settings: object


_records: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()


def optimize(
    module: M,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    check_args: Sequence[Any] = (),
    backends: Sequence[str | Backend] | None = None,
    budget: float = 300.0,
    gradients: bool = False,
    dynamic: bool = True,
    tolerance: float | None = None,
    libraries: Sequence[str | os.PathLike[str]] = (),
    cache: bool | str | os.PathLike[str] = True,
    progress: bool = True,
) -> M:
    """The fastest compilation of `module` that agrees with eager, or eager if that is as fast.

    The result has the class, parameters and state_dict of `module`, which is left as it was. Calls that the compiled
    code was not checked for run eagerly.

    Args:
        module: in the mode, training or eval, in which it will be used.
        example_args: the positional arguments of a typical call. Anything but a tuple or list is the only argument,
            except for a dict that the module takes only as keywords.
        example_kwargs: its keyword arguments.
        check_args: more calls to check and time, each as positional arguments or as a dict of keywords. Sizes that
            differ among them may vary.
        backends: names or instances. By default, all that are registered.
        budget: seconds after which no more compilers are started.
        gradients: compile, check and time the backward pass too.
        dynamic: also serve other batch sizes.
        tolerance: the largest relative error allowed. By default, it follows from the dtypes.
        libraries: shared libraries to load into the process first, such as Static Runtime dispatchers.
        cache: the folder in which choices are remembered, True for the default one, or False.
        progress: say on stderr what is being compiled.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UserError(f"optimize takes an uncompiled torch.nn.Module, not {type(module).__name__}")
    if lazy := [name for name, tensor in tree.named_tensors(module).items() if nn.parameter.is_lazy(tensor)]:
        raise UserError(f"{type(module).__name__} has not made its {lazy[0]!r} yet; call it once, then optimize it")
    for name, value in (("budget", budget), ("tolerance", tolerance)):
        if value is not None and not value >= 0:
            raise UserError(f"{name} must be at least 0, not {value}")
    wanted = registry.registered() if backends is None else [backends] if isinstance(backends, str) else backends
    chosen = list(dict.fromkeys(registry.find(each) if isinstance(each, str) else each for each in wanted))
    checks = Checks(gradients, tolerance, dynamic, tuple(map(_load_library, libraries)))
    folder = memory.default_folder() if cache is True else Path(cache) if cache else None
    search = Search(chosen, budget, memory.Memory(folder), progress)

    with torch.inference_mode(False), tree.preserved(module), warnings.catch_warnings():
        # torch's compilers use parts of torch that it has deprecated. Under `-W error` that would fail them all.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`", FutureWarning)
        calls = _calls(module, example_args, dict(example_kwargs or {}), check_args)
        if gradients and not any(tensor.requires_grad for tensor in tensors_in((calls, [*module.parameters()]))):
            calls = pytree.tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), calls)
        try:
            job = Job(module, calls, checks)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{type(module).__name__} fails on the example, uncompiled: {summary(error)}") from error
        plan = search.plan("", job)
    result = tree.mirror(module)
    plan.apply(result)
    _records[result] = Record(job, plan, chosen, settings(result))
    return result


def get_report(module: nn.Module) -> Report:
    """What `optimize` tried, and why it chose as it did, for a module that it returned."""
    return record_of(module).plan.report


def record_of(module: nn.Module) -> Record:
    if not isinstance(module, nn.Module) or module not in _records:
        raise UserError(
            f"expected a module that treadle_jit.optimize returned; this {type(module).__name__} is not one"
        )
    return _records[module]


def settings(root: nn.Module) -> object:
    """What compiled code takes as fixed, in a form that holds no module alive."""
    plain = [
        (
            path,
            type(module),
            {name: repr(value) for name, value in vars(module).items() if type(value) in CONSTANT_TYPES},
        )
        for path, module in root.named_modules()
    ]
    return plain, [(slot.path, TensorType.of(slot.holder[slot.key])) for slot in tree.slots(root)]


def _calls(module: nn.Module, example: Any, kwargs: dict[str, Any], others: Sequence[Any]) -> list[Call]:
    if isinstance(others, Mapping):
        raise UserError("check_args is a list of calls; put the dict in one")
    args = _as_tuple(example)
    if isinstance(example, Mapping) and _only_as_keywords(module, example, kwargs):
        args, kwargs = (), {**example, **kwargs}
    positional = Parameters.of(module).positional
    first = args[0] if args and isinstance(args[0], Mapping) else None
    calls: list[Call] = [(args, kwargs)]
    for other in others:
        # Where the first argument is a dict too, keywords are known by its name among them.
        if isinstance(other, Mapping) and (first is None or (other.keys() - first.keys()) & set(positional[:1])):
            calls.append(((), {**kwargs, **other}))
        else:
            given = _as_tuple(other)
            calls.append((given, {name: kwargs[name] for name in kwargs if name not in positional[: len(given)]}))
    return calls


def _only_as_keywords(module: nn.Module, example: Mapping[str, Any], kwargs: dict[str, Any]) -> bool:
    def runs(call: Call) -> bool:
        layout, tensors = examples.Layout.of(call)
        args, keywords = layout.fill(examples.fresh(tensors))
        try:
            tree.scratch(module)(*args, **keywords)
        except Exception:
            return False
        return True

    return not runs(((example,), kwargs)) and runs(((), {**example, **kwargs}))


def _as_tuple(args: Any) -> tuple[Any, ...]:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _load_library(name: str | os.PathLike[str]) -> Path:
    path = Path(name).resolve()
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise UserError(f"cannot load the library {name}: {error.__cause__ or error}") from error
    return path
