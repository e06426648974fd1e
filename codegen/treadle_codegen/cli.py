"""The `treadle-codegen` command."""

import gc
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from treadle_codegen import compiler, cpp_files, emit_ops, emit_tests, schemas, selection
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag

_USAGE = "treadle-codegen [-s SOURCE] [-p OPS.cpp] [-t TEST.cc] [flags]"

# Where torch's own generator reads and writes in PyTorch's source tree, which it expects in the folder caffe2.
_TREES = (Path("caffe2"), Path())
_SOURCE = "aten/src/ATen"
_OPS = "torch/csrc/jit/runtime/static/generated_ops.cpp"
_TESTS = "benchmarks/static_runtime/test_generated_ops.cc"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Writes dispatchers for PyTorch's Static Runtime, and their tests, from ATen's operator schemas.

    With no output named, it writes the two files of torch's own generator into PyTorch's source tree, which is the
    folder caffe2 or the current one.
    """

    source_path: Path | None = flag(
        "The folder that holds native/native_functions.yaml and native/tags.yaml. "
        "Default: the source tree's if there is one, else (and for --library) the torch wheel's.",
        default=None,
        short="s",
    )
    generated_ops_cpp_path: Path | None = flag("Where to write the dispatchers.", default=None, short="p")
    generated_ops_test_cpp_path: Path | None = flag("Where to write their googletest cases.", default=None, short="t")
    library: Path | None = flag("Compile the dispatchers into this file, for torch.ops.load_library.", default=None)
    only: tuple[str, ...] = flag(
        "Generate just these: base names such as topk, or overloads such as max.dim.", default=(), metavar="OP,..."
    )
    for_model: tuple[Path, ...] = flag("Generate just what this TorchScript file calls.", default=(), metavar="FILE")
    shards: int = flag(
        "Let the dispatchers' file be compiled in this many parts, with -DTREADLE_SHARD=0 and so on.",
        default=1,
        minimum=1,
        maximum=emit_ops.MAX_SHARDS,
    )
    report: bool = flag(
        "List each operator that is left out or needs its functional form, with the reason.", default=False
    )

    def __post_init__(self) -> None:
        targets = [self.generated_ops_cpp_path, self.generated_ops_test_cpp_path, self.library]
        paths = [os.path.realpath(target) for target in targets if target is not None]
        if len(set(paths)) < len(paths):
            raise UserError(f"{max(paths, key=paths.count)} is named for two outputs; give each its own file")
        if self.only and not self.names:
            raise UserError("--only needs at least one operator, as in --only topk,max.dim")

    @property
    def names(self) -> list[str]:
        return [name for names in self.only for name in names.replace(",", " ").split()]


def _with_tree_defaults(options: Options) -> Options:
    tree = next((tree for tree in _TREES if (tree / _SOURCE).is_dir() or (tree / _OPS).parent.is_dir()), None)
    if tree and not options.source_path and not options.library:
        options = replace(options, source_path=tree / _SOURCE)
    if options.generated_ops_cpp_path or options.generated_ops_test_cpp_path or options.library or options.report:
        return options
    if not tree:
        raise UserError(
            f"there is no caffe2/{_SOURCE} or {_SOURCE} here; run this in PyTorch's source tree, "
            "or give -p OPS.cpp and -t TEST.cc, --library or --report"
        )
    return replace(options, generated_ops_cpp_path=tree / _OPS, generated_ops_test_cpp_path=tree / _TESTS)


def _generate(argv: list[str]) -> None:
    options = _with_tree_defaults(command.parse(Options, argv, _USAGE))
    used = None
    if options.for_model:
        from treadle_codegen import models  # Imports torch, which takes seconds.

        used = {name for path in options.for_model for name in models.operators(path)}
    parsed = schemas.load(options.source_path or schemas.WHEEL_SOURCE)
    chosen = selection.select(parsed, options.names or None, used)

    sources = {}
    if options.generated_ops_cpp_path:
        sources[options.generated_ops_cpp_path] = emit_ops.emit(chosen.overloads, options.shards)
    if options.generated_ops_test_cpp_path:
        sources[options.generated_ops_test_cpp_path] = emit_tests.emit(chosen.overloads)
    with cpp_files.writing(sources):
        if options.library:
            compiler.build_library(chosen.overloads, options.library)

    if options.report:
        for name, reason in [*chosen.left_out, *((o.name, o.reason) for o in chosen.overloads if o.reason)]:
            print(f"{name}: {reason}")
    views = sum(overload.is_view for overload in chosen.overloads)
    print(f"generated view ops: {views}", file=sys.stderr)
    print(f"total grouped native ops: {parsed.total}")
    print(f"structured grouped native ops: {len(parsed.groups)}")
    print(f"generated grouped native ops: {len(chosen.overloads) - views}")


def main() -> NoReturn:
    # The parser makes many small objects that live to the end, so collecting only costs time.
    gc.disable()
    command.run("treadle-codegen", _generate)


if __name__ == "__main__":
    main()
