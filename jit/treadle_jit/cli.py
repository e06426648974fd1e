"""`treadle-jit`: optimises the module that a factory builds, reports, and saves it."""

import contextlib
import functools
import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import treadle_jit
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag
from treadle_jit.errors import summary

_USAGE = "treadle-jit package.module:factory [flags]"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Compiles a module with each back end, checks each against eager, and reports the fastest.

    The factory takes no arguments. It returns (module, example_args), (module, example_args, example_kwargs), or just
    a module that has `irreps_in` or `_make_tracing_inputs`. It is imported from the current folder or the environment.
    """

    output: Path | None = flag("Save the result here, for treadle_jit.load.", default=None, short="o")
    torchscript: bool = flag("Make --output a plain TorchScript file, for torch.jit.load.", default=False)
    backend: tuple[str, ...] = flag(
        "Try only this of torchscript, static_runtime, aot_inductor and torch_compile.", default=(), metavar="NAME"
    )
    budget: float = flag("Start no compiler after this long.", default=300.0, minimum=0, metavar="SECONDS")
    gradients: bool = flag("Compile, check and time the backward pass too.", default=False)
    dynamic: bool = flag("Also serve other batch sizes; --no-dynamic serves only the example's.", default=True)
    tolerance: float | None = flag("The largest relative error allowed.", default=None, minimum=0)
    library: tuple[Path, ...] = flag("Load this shared library of Static Runtime dispatchers first.", default=())
    cache: bool = flag("Remember the choice in $TREADLE_JIT_CACHE; --no-cache searches afresh.", default=True)
    json: bool = flag("Print the report as JSON.", default=False)


def main() -> None:
    command.run("treadle-jit", _run)


def _run(argv: list[str]) -> None:
    options, positional = command.parse_with_arguments(Options, argv, _USAGE)
    if len(positional) != 1 or not all(positional[0].partition(":")):
        raise UserError(f"name one factory, as in: {_USAGE}")
    if (output := options.output) and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise UserError(f"cannot write {output}: name a file in a folder that exists and is writable")
    if options.torchscript and not output:
        raise UserError("--torchscript needs --output")

    with contextlib.redirect_stdout(sys.stderr):  # What the model prints is no part of the report.
        built = _build(positional[0])
        fast = treadle_jit.optimize(
            *built,
            backends=options.backend or None,
            budget=options.budget,
            gradients=options.gradients,
            dynamic=options.dynamic,
            tolerance=options.tolerance,
            libraries=options.library,
            cache=options.cache,
        )
    report = treadle_jit.get_report(fast)
    print(report.to_json() if options.json else report, flush=True)
    if output:
        with contextlib.redirect_stdout(sys.stderr):
            print(f"saved the {treadle_jit.save(fast, output, torchscript=options.torchscript)} code to {output}")


def _build(target: str) -> tuple[Any, Any, Any]:
    source, _, name = target.partition(":")
    if source.endswith(".py") or os.sep in source:
        dotted = source.removesuffix(".py").replace(os.sep, ".").lstrip(".")
        raise UserError(f"name a module, not a file: {dotted}:{name}")
    sys.path.insert(0, os.getcwd())
    try:
        factory: Any = functools.reduce(getattr, name.split("."), importlib.import_module(source))
    except Exception as error:
        raise UserError(f"cannot import {target}: {summary(error)}") from error
    try:
        built = factory()
    except Exception as error:
        raise UserError(f"{target}() failed: {summary(error)}") from error
    from torch import nn

    if isinstance(built, nn.Module):
        try:
            # The largest of several, because a batch of 1 says the least about a model.
            drawn = [methods["forward"] for methods in treadle_jit.get_tracing_inputs(built, 32)]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{target} returned no example; return (module, example_args)") from error
        return built, max(drawn, key=lambda args: sum(getattr(arg, "nbytes", 0) for arg in args)), None
    if not (isinstance(built, tuple) and len(built) in (2, 3)):
        raise UserError(f"{target} must return (module, example_args), not {type(built).__name__}")
    return built[0], built[1], built[2] if len(built) == 3 else None


if __name__ == "__main__":
    main()
