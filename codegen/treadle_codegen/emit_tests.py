"""Writes a googletest case for each overload: an IR graph round it, and TorchScript that makes its inputs."""

import ast
from collections.abc import Sequence

from torchgen.model import Argument, BaseTy, Type

from treadle_codegen import arguments, cpp_files, special_cases
from treadle_codegen.selection import Overload

_FLOAT64 = "7"  # TorchScript passes a dtype as its number.
_VALUES = {
    BaseTy.Device: 'torch.device("cpu")',
    BaseTy.Layout: "0",
    BaseTy.MemoryFormat: "0",
    BaseTy.Scalar: "0.5",
    BaseTy.ScalarType: _FLOAT64,
    BaseTy.SymInt: "1",
    # Inside the domain of nearly every function, and clear of its poles.
    BaseTy.Tensor: "torch.rand(N, N) * 0.8 + 0.1",
    BaseTy.bool: "False",
    BaseTy.float: "0.5",
    BaseTy.int: "1",
    BaseTy.str: '""',
}
_AS_INT = (BaseTy.SymInt, BaseTy.ScalarType, BaseTy.Layout, BaseTy.MemoryFormat)


def emit(overloads: Sequence[Overload]) -> str:
    """One C++ file, to link with the dispatchers, torch and gtest_main."""
    return "\n".join([cpp_files.BANNER, cpp_files.support("test_support.cpp"), *map(_case, overloads)])


def _case(overload: Overload) -> str:
    kind = "View" if overload.is_view else "OutVariant"
    check = "Functional" if overload.out_form == "never" else kind
    return (
        f"TEST({kind}, {overload.functional.func.name.unambiguous_name()}) {{\n"
        f'treadle::test::Check{check}("aten::{overload.name}", R"ir(\n{graph(overload)})ir",\n'
        f'R"script(\n{inputs_script(overload)})script");\n}}\n'
    )


def graph(overload: Overload) -> str:
    """The IR of a graph that takes the overload's arguments and returns its results."""
    schema = overload.functional.func
    inputs = list(schema.schema_order_arguments())
    results = [f"%result{index}" for index in range(len(schema.returns))]
    typed = ", ".join(f"{name} : {_ir_type(result.type)}" for name, result in zip(results, schema.returns, strict=True))
    lines = [f"{typed} = aten::{overload.functional.root_name}({', '.join(f'%{a.name}' for a in inputs)})"]
    if not overload.is_view:
        lines += [f"{name}_seen : Tensor = treadle_test::observe({name})" for name in results]
        results = [f"{name}_seen" for name in results]
    header = f"graph({', '.join(f'%{a.name} : {_ir_type(a.type)}' for a in inputs)}):"
    return _indented(header, [*lines, f"return ({', '.join(results)})"])


def inputs_script(overload: Overload) -> str:
    """The TorchScript of `inputs(N)`, which returns the overload's arguments at size N."""
    special = special_cases.test_inputs(overload.functional)
    inputs = list(overload.functional.func.schema_order_arguments())
    lines = [f"{name} = {value}" for name, value in special.items() if name.startswith("_")]
    for argument in inputs:
        element, _, _ = arguments.unwrap(argument.type)
        value = special.get(argument.name) or _value(argument, special)
        # TorchScript takes a bare [] for a list of tensors.
        annotation = f": List[{'float' if element == BaseTy.float else 'int'}]" if value == "[]" else ""
        lines.append(f"{argument.name}{annotation} = {value}")
    return _indented("def inputs(N: int):", [*lines, f"return ({' '.join(f'{a.name},' for a in inputs)})"])


def _indented(header: str, lines: Sequence[str]) -> str:
    return f"    {header}\n" + "".join(f"      {line}\n" for line in lines) + "  "


def _ir_type(type_: Type) -> str:
    element, listed, optional = arguments.unwrap(type_)
    assert element is not None, "selection lets no deeper type through"
    return ("int" if element in _AS_INT else element.name) + "[]" * listed + "?" * optional


def _value(argument: Argument, special: dict[str, str]) -> str:
    element, listed, optional = arguments.unwrap(argument.type)
    assert element is not None, "selection lets no deeper type through"
    # Left at None, a dispatcher that dropped its dtype argument would pass.
    if element == BaseTy.ScalarType and not listed:
        return _FLOAT64
    value = special.get(element.name, _VALUES[element])
    if argument.default is not None and (default := _literal(argument.default)):
        if not listed or default == "None" or default.startswith("["):
            return f"float({default})" if element == BaseTy.float and default.isdigit() and not listed else default
        value = default
    elif optional and not listed and element != BaseTy.Scalar:
        return "None"
    list_type = argument.type.is_list_like()
    return f"[{', '.join([value] * (list_type.size or 2))}]" if list_type else value


def _literal(default: str) -> str | None:
    """A default as TorchScript, unless it is a name such as `Mean`. Its text cannot end the C++ string round it."""
    try:
        value = ast.literal_eval(default)
    except (SyntaxError, ValueError):
        return None
    if isinstance(value, str):
        return (
            '"'
            + "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in value.encode())
            + '"'
        )
    return None if '"' in repr(value) else repr(value)
