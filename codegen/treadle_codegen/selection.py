"""Decides which operators get a dispatcher, and why each of the others does not."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torchgen.model import BaseTy, DispatchKey, NativeFunction, NativeFunctionsGroup

from treadle_codegen import arguments, special_cases
from treadle_codegen.schemas import Schemas
from treadle_common.errors import UserError

# In the order in which torch's dispatcher would choose for a CPU tensor.
_KERNEL_KEYS = (
    DispatchKey.CPU,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)


@dataclass(frozen=True)
class Overload:
    """`direct` is the out form of `functional`, or the same function for a view. `key` holds its kernel.

    `out_form` says when `direct` is called, and `reason` why not always.
    """

    functional: NativeFunction
    direct: NativeFunction
    key: DispatchKey
    out_form: special_cases.OutForm = "always"
    reason: str = ""

    @property
    def name(self) -> str:
        return str(self.functional.func.name)

    @property
    def is_view(self) -> bool:
        return self.direct is self.functional


@dataclass(frozen=True)
class Selection:
    """The overloads to generate, and the (name, reason) of those left out, each sorted by name."""

    overloads: tuple[Overload, ...]
    left_out: tuple[tuple[str, str], ...]


def select(schemas: Schemas, only: Collection[str] | None = None, used: Collection[str] | None = None) -> Selection:
    """Everything that is supported, or just what is named.

    `only` holds names that a user typed, each of which must yield a dispatcher; a base name stands for all its
    overloads. `used` holds the exact names that a model calls, whether they are supported or not.
    """
    candidates = list(_candidates(schemas))
    if only is not None or used is not None:
        wanted = set(used or ())
        known = [str(function.func.name) for function in schemas.functions]
        for typed in only or ():
            wanted |= _resolve(typed, known, candidates)
        candidates = [candidate for candidate in candidates if candidate.names & wanted]
    candidates.sort(key=lambda candidate: (candidate.functional.root_name, str(candidate.functional.func.name)))
    return Selection(
        overloads=tuple(c.outcome for c in candidates if isinstance(c.outcome, Overload)),
        left_out=tuple((str(c.functional.func.name), c.outcome) for c in candidates if isinstance(c.outcome, str)),
    )


@dataclass(frozen=True)
class _Candidate:
    functional: NativeFunction
    # Those of the in-place and out forms too: Static Runtime rewrites `add_` to `add` where it can.
    names: frozenset[str]
    outcome: Overload | str


def _candidates(schemas: Schemas) -> Iterator[_Candidate]:
    for group in schemas.groups:
        outcome = _reason_against_group(group) or _judge(schemas, group.functional, group.out)
        yield _Candidate(group.functional, frozenset(str(f.func.name) for f in group.functions()), outcome)
    for view in schemas.views:
        yield _Candidate(view, frozenset([str(view.func.name)]), _judge(schemas, view, view))


def _reason_against_group(group: NativeFunctionsGroup) -> str | None:
    if "generated" in group.out.tags and not special_cases.covered(group.functional):
        return "its out variant is auto-generated: it allocates a result and copies it"
    if group.mutable is not None or "generated" in group.functional.tags:
        return "it changes its inputs"
    if any(arguments.unwrap(result.type) != (BaseTy.Tensor, False, False) for result in group.functional.func.returns):
        return "it returns a list, which the memory planner does not keep"
    return None


def _judge(schemas: Schemas, functional: NativeFunction, direct: NativeFunction) -> Overload | str:
    if functional.namespace != "aten":
        return "it is not in the aten namespace"
    by_name = special_cases.covered(functional)
    if functional.root_name.startswith("_") and not by_name:
        return "it is private to torch"
    if "backward" in functional.root_name and not by_name:
        return "it computes a gradient, and Static Runtime is for inference"
    if "nondeterministic_seeded" in functional.tags:
        return "it is random"
    for argument in functional.func.schema_order_arguments():
        if arguments.reader(argument.type) is None:
            return f"its argument `{argument}` has a type that is not supported"
    if reason := special_cases.reason_left_out(functional):
        return reason
    for key in _KERNEL_KEYS:
        if key in schemas.kernels and schemas.kernels[key].has_kernel(direct):
            return Overload(functional, direct, key, *by_name or ())
    return "it has no kernel for dense CPU tensors"


def _resolve(typed: str, names: Sequence[str], candidates: Iterable[_Candidate]) -> set[str]:
    name = typed.strip().lower().removeprefix("aten::")
    meant = {known for known in names if name in (known.lower(), known.lower().partition(".")[0])}
    if name.endswith(".default"):
        meant = {known for known in names if known.lower() == name.removesuffix(".default")}
    if not meant:
        close = difflib.get_close_matches(name, names, n=1)
        raise UserError(f"there is no operator {typed!r}" + (f"; did you mean {close[0]}?" if close else ""))
    outcomes = [candidate.outcome for candidate in candidates if candidate.names & meant]
    if not any(isinstance(outcome, Overload) for outcome in outcomes):
        reason = outcomes[0] if outcomes else "it has no out variant and is not a view"
        raise UserError(f"cannot generate {typed.strip()}: {reason}")
    return meant
