"""Writes the dispatchers: two small functions for each overload, and one registration for each base name."""

from collections.abc import Sequence

from torchgen.api import cpp

from treadle_codegen import arguments, cpp_files
from treadle_codegen.selection import Overload

MAX_SHARDS = 64


def emit(overloads: Sequence[Overload], shards: int = 1) -> str:
    """One C++ file that needs only torch.

    With several shards it may also be compiled once for each, with `-DTREADLE_SHARD=0` and so on. Shard 0 holds the
    support code, whose headers are the slowest, and the others share the operators.
    """
    operators: dict[tuple[str, bool], list[Overload]] = {}
    for overload in overloads:
        operators.setdefault((overload.functional.root_name, overload.is_view), []).append(overload)
    families, support = list(operators.values()), cpp_files.support("dispatch.cpp")
    if shards == 1:
        sections = [support, _section(families)]
    else:
        parts = [support, *(_section(families[start :: shards - 1]) for start in range(shards - 1))]
        sections = [
            f"#if !defined(TREADLE_SHARD) || TREADLE_SHARD == {index}\n{part}\n#endif  // Shard {index}\n"
            for index, part in enumerate(parts)
        ]
    return "\n".join([cpp_files.BANNER, cpp_files.support("dispatch.h"), *sections])


def _section(families: Sequence[Sequence[Overload]]) -> str:
    headers = set()
    for overload in (overload for family in families for overload in family):
        headers.add(f"{overload.functional.root_name}_ops.h")
        if overload.out_form != "never":
            headers.add(f"{overload.direct.root_name}_{overload.key.lower()}_dispatch.h")
    includes = "".join(f"#include <ATen/ops/{header}>\n" for header in sorted(headers))
    body = "\n".join(_operator(family) for family in families)
    return f"{includes}\nnamespace treadle {{\nnamespace {{\n\n{body}\n}}  // namespace\n}}  // namespace treadle\n"


def _operator(family: Sequence[Overload]) -> str:
    base, kind = family[0].functional.root_name, "View" if family[0].is_view else "OutVariant"
    rows = []
    for overload in family:
        symbol = overload.functional.func.name.unambiguous_name()
        direct = "nullptr" if overload.out_form == "never" else f"direct_{symbol}"
        condition = ", /*needs_contiguous=*/true" if overload.out_form == "contiguous" else ""
        rows.append(f'{{"aten::{overload.name}", general_{symbol}, {direct}{condition}}}')
    registration = f'const Registration k{kind}_{base}(Kind::k{kind}, "aten::{base}", {{{", ".join(rows)}}});\n'
    return "".join(map(_functions, family)) + registration


def _functions(overload: Overload) -> str:
    schema = overload.functional.func
    symbol = schema.name.unambiguous_name()
    positions = {argument.name: index for index, argument in enumerate(schema.schema_order_arguments())}
    general = [arguments.reader(a.type, positions[a.name], symbolic=True) for a in schema.schema_order_arguments()]
    general_call = f"at::_ops::{symbol}::call({', '.join(map(str, general))})"
    text = f"// {overload.name}: {overload.reason}.\n" if overload.reason else ""
    text += f"void general_{symbol}(Call call) {{ call.returns({general_call}); }}\n"
    if overload.out_form == "never":
        return text
    # By name, because a factory's out form takes its dtype, layout and device from the output.
    direct = [arguments.reader(a.type, positions[a.name]) for a in overload.direct.func.arguments.flat_non_out]
    direct += [f"call.kept({index})" for index in range(len(overload.direct.func.arguments.out))]
    kernel = f"at::{overload.key.lower()}::{cpp.name(overload.direct.func, faithful_name_for_out_overloads=True)}"
    direct_call = f"{kernel}({', '.join(map(str, direct))})"
    if overload.is_view:
        direct_call = f"call.returns({direct_call})"
    return text + f"void direct_{symbol}(Call call) {{ {direct_call}; }}\n"
