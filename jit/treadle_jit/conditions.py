"""Conditions on varying sizes: Python expressions in names such as "n0", each of which stands for an axis."""

import ast
import math
import re
from collections.abc import Mapping, Sequence

import torch

Sizes = dict[str, int]

_NAME = re.compile(r"\bn\d+\b")
_LONGEST_QUOTED = 60


def holds(condition: str, sizes: Sizes) -> bool:
    """Conditions come from back ends, directly or in a file that also holds their machine code."""
    try:
        return bool(eval(condition, {"math": math, "torch": torch}, sizes))
    except ZeroDivisionError:
        return False


def exactly(alternatives: Sequence[Sizes]) -> str:
    """The condition that only these sizes meet."""
    terms = (" and ".join(f"{name} == {size}" for name, size in sizes.items()) or "True" for sizes in alternatives)
    return " or ".join(dict.fromkeys(terms))


def both(*conditions: str) -> str:
    terms = [f"({term})" if " or " in term else term for term in dict.fromkeys(conditions) if term != "True"]
    return " and ".join(terms) or "True"


def names_in(condition: str) -> list[str]:
    return list(dict.fromkeys(_NAME.findall(condition)))


def small(sizes: Sizes) -> Sizes:
    """Those of 0 or 1. Compilers assume that a varying size is neither, so each such combination has to be tried."""
    return {name: size for name, size in sizes.items() if size < 2}


def explain(condition: str, sizes: Sizes, axes: Mapping[str, str]) -> str:
    """The first part of the condition that the sizes break, with `axes` in the place of its names."""
    part = ast.parse(condition, mode="eval").body
    while isinstance(part, ast.BoolOp) and isinstance(part.op, ast.And):
        part = next(term for term in part.values if not holds(ast.unparse(term), sizes))
    text = ast.unparse(part)
    quoted = _NAME.sub(lambda name: axes[name[0]], text)
    found = describe({name: sizes[name] for name in names_in(text)[:3]}, axes)
    return f"does not hold where {found}" + (f": it needs {quoted}" if len(quoted) <= _LONGEST_QUOTED else "")


def describe(sizes: Sizes, axes: Mapping[str, str]) -> str:
    return " and ".join(f"{axes[name]} is {size}" for name, size in sizes.items())
