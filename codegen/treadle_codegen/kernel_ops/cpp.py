"""Emits the kernels' declarations and the table that replay dispatches through."""

from treadle_codegen.kernel_ops.schema import Op, Scalar, Schema, Tensor, camel_case

_BANNER = "// Generated from ops.yaml. Do not edit."
_SCALARS = {"int": "int64_t", "float": "float", "bool": "bool"}
_ELEMENTS = {"f32": "float", "f64": "double", "i32": "int32_t", "i8": "int8_t", "u8": "uint8_t"}


def header(schema: Schema) -> str:
    lines = [_BANNER, "#pragma once", '#include "npu/kernels/abi.h"', "namespace treadle {"]
    lines += [f"constexpr int k{camel_case(name)} = {value};" for name, value in schema.constants.items()]
    for name, members in schema.enums.items():
        lines.append(f"enum class {name} : int32_t {{ {', '.join('k' + camel_case(member) for member in members)} }};")
    for op in schema.ops:
        lines += _declaration(op)
    return "\n".join([*lines, "}  // namespace treadle", ""])


def dispatcher(schema: Schema) -> str:
    lines = [_BANNER, '#include "npu/kernels/ops.h"', "namespace treadle {", "const Kernel kKernels[] = {"]
    lines += [
        f"    [](const void* args, Team& team) {{ {name}(*static_cast<const {name}Args*>(args), team); }},"
        for name in (op.type_name for op in schema.ops)
    ]
    return "\n".join([*lines, "};", "}  // namespace treadle", ""])


def _declaration(op: Op) -> list[str]:
    return [
        "",
        f"struct {op.type_name}Args {{",
        *(f"  {_type(argument)} {argument.name};" for argument in op.arguments),
        *(f"  int64_t {size};" for size in op.sizes),
        "};",
        f"void {op.type_name}(const {op.type_name}Args& args, Team& team);",
    ]


def _type(argument: Scalar | Tensor) -> str:
    if isinstance(argument, Scalar):
        return _SCALARS.get(argument.type, argument.type)
    if argument.element == "floats":
        return "Floats"
    return f"{'' if argument.mutable else 'const '}{_ELEMENTS[argument.element]}*"
