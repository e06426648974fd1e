"""ops.yaml, parsed into frozen dataclasses that hold no C++ or Python. Its own header describes the format."""

import ast
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import yaml

SCALARS = ("int", "float", "bool")
ELEMENTS = ("f32", "f64", "i32", "i8", "u8", "floats")

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_TENSOR = re.compile(r"(?P<mutable>mut )?(?P<element>\w+)\[(?P<shape>[\w, ]+)\](?P<optional>\?)?")


class SchemaError(ValueError):
    """A mistake in ops.yaml."""


@dataclasses.dataclass(frozen=True)
class Scalar:
    name: str
    type: str
    """One of SCALARS, or an enum's name."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    element: str
    shape: tuple[int | str, ...]
    """Fixed sizes, and the names of sizes that the call decides."""
    mutable: bool
    optional: bool


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    doc: str
    arguments: tuple[Scalar | Tensor, ...]
    requirements: tuple[str, ...]

    @property
    def type_name(self) -> str:
        return camel_case(self.name)

    @property
    def sizes(self) -> tuple[str, ...]:
        """The named sizes, in order of first use."""
        shapes = (argument.shape for argument in self.arguments if isinstance(argument, Tensor))
        return tuple(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)))


@dataclasses.dataclass(frozen=True)
class Schema:
    constants: Mapping[str, int]
    enums: Mapping[str, list[str]]
    ops: tuple[Op, ...]


def camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def parse(text: str) -> Schema:
    try:
        document = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise SchemaError(str(error)) from error
    if not isinstance(document, dict) or not isinstance(document.get("ops"), list):
        raise SchemaError("expected a mapping with a list under `ops`")
    constants, enums = document.get("constants", {}), document.get("enums", {})
    ops = []
    for entry in document["ops"]:
        try:
            ops.append(_parse_op(entry, constants, enums))
        except KeyError as error:
            raise SchemaError(f"{entry.get('name', 'an op')}: `{error.args[0]}` is missing") from error
        except (SchemaError, SyntaxError) as error:
            raise SchemaError(f"{entry['name']}: {error}") from error
    _check_names([*constants, *enums, *(op.name for op in ops)])
    return Schema(constants, enums, tuple(ops))


def _parse_op(entry: dict[str, Any], constants: Mapping[str, int], enums: Mapping[str, list[str]]) -> Op:
    arguments = tuple(_parse_argument(name, str(kind), constants, enums) for name, kind in entry["args"].items())
    op = Op(entry["name"], " ".join(entry["doc"].split()), arguments, tuple(entry.get("require", ())))
    names = [*entry["args"], *op.sizes]
    _check_names(names)
    for requirement in op.requirements:
        for node in ast.walk(ast.parse(requirement, mode="eval")):
            if isinstance(node, ast.Name) and node.id not in (*names, *constants, *enums, "torch"):
                raise SchemaError(f"`{requirement}` uses the unknown name {node.id}")
    return op


def _parse_argument(
    name: str, kind: str, constants: Mapping[str, int], enums: Mapping[str, list[str]]
) -> Scalar | Tensor:
    if kind in SCALARS or kind in enums:
        return Scalar(name, kind)
    match = _TENSOR.fullmatch(kind)
    if not match or match["element"] not in ELEMENTS:
        raise SchemaError(f"{name} has the unknown type `{kind}`")
    sizes = [size.strip() for size in match["shape"].split(",")]
    shape = tuple(int(size) if size.isdigit() else constants.get(size, size) for size in sizes)
    return Tensor(name, match["element"], shape, bool(match["mutable"]), bool(match["optional"]))


def _check_names(names: list[str]) -> None:
    for name in names:
        if not _NAME.fullmatch(name):
            raise SchemaError(f"{name!r} is not an identifier")
        if names.count(name) > 1:
            raise SchemaError(f"{name} is defined twice")
