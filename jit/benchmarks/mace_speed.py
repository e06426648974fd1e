"""Times the energy and forces of a MACE beside e3nn's jit and torch.compile. Needs mace-torch. Prints Markdown."""

import contextlib
import copy
import functools
import itertools
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mace  # Before e3nn, whose pinned release cannot be imported without a variable that this sets.

# isort: split
import ase
import ase.build
import e3nn.util.jit
import numpy
import torch
from e3nn import o3
from mace import data, modules, tools
from mace.tools.compile import prepare
from mace.tools.scripts_utils import extract_model

import treadle_jit
from treadle_common import command, host
from treadle_common.flags import flag
from treadle_jit import timing
from treadle_jit.report import duration

_ELEMENTS = [1, 6, 7, 8]
_CUTOFF = 5.0
_SPACING = 3.1  # Angstroms between molecules, at the density of water.
_OURS = "treadle_jit"

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Times a two-layer MACE with random weights on a periodic box of water, in float32."""

    channels: int = flag("Of each of the hidden irreps 0e and 1o.", default=128, minimum=1)
    side: int = flag("Molecules along each side of the box.", default=3, minimum=2)
    backend: tuple[str, ...] = flag("The back ends that optimize tries.", default=("aot_inductor",), metavar="NAME")
    threads: int | None = flag("How many threads. By default, one for each CPU.", default=None, minimum=1)


def build_model(channels: int) -> Any:
    return modules.ScaleShiftMACE(
        hidden_irreps=o3.Irreps(f"{channels}x0e + {channels}x1o"),
        max_ell=3,
        correlation=3,
        num_interactions=2,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        r_max=_CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        MLP_irreps=o3.Irreps("16x0e"),
        gate=torch.nn.functional.silu,
        atomic_numbers=_ELEMENTS,
        num_elements=len(_ELEMENTS),
        atomic_energies=numpy.zeros(len(_ELEMENTS)),
        avg_num_neighbors=20.0,
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
    )


def water(side: int) -> Batch:
    generator = numpy.random.default_rng(side)
    box = ase.Atoms(cell=[side * _SPACING] * 3, pbc=True)
    for site in itertools.product(range(side), repeat=3):
        molecule = ase.build.molecule("H2O")
        molecule.euler_rotate(*generator.uniform(0, 360, 3))
        molecule.translate(numpy.array(site) * _SPACING)
        box += molecule
    graph = data.AtomicData.from_config(data.config_from_atoms(box), tools.AtomicNumberTable(_ELEMENTS), _CUTOFF)
    batch: Batch = tools.torch_geometric.Batch.from_data_list([graph]).to_dict()
    return batch


def _for_inference(model: Any) -> Any:
    """As MACECalculator leaves it."""
    return model.eval().requires_grad_(False)


def _with_treadle(model: Any, batch: Batch, options: Options) -> Any:
    """For any number of atoms and edges, as a simulation needs."""
    others = [(water(options.side - 1),)]
    fast = treadle_jit.optimize(model, (batch,), check_args=others, backends=options.backend, cache=False)
    print(treadle_jit.get_report(fast), file=sys.stderr)
    return fast


def _with_torch_compile(model: Any) -> Any:
    """MACECalculator's own way, as one graph, and for these sizes only."""
    rebuilt = _for_inference(prepare(extract_model)(model=model, map_location="cpu"))
    compiled = torch.compile(rebuilt, fullgraph=True, dynamic=False)
    return lambda batch: compiled(batch | {"positions": batch["positions"].detach().requires_grad_()}, training=True)


def main(argv: list[str]) -> None:
    options = command.parse(Options, argv, "mace_speed [flags]")
    torch.set_num_threads(options.threads or host.allowed_cpus())
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    model, batch = _for_inference(build_model(options.channels)), water(options.side)
    expected = model(batch)
    # Ours goes before torch.compile, so that it is the peer that finds kernels already in Inductor's cache.
    builders: dict[str, Callable[[], Any]] = {
        "eager": lambda: model,
        "e3nn.util.jit": lambda: e3nn.util.jit.compile(copy.deepcopy(model)),
        _OURS: lambda: _with_treadle(model, batch, options),
        "torch.compile": lambda: _with_torch_compile(model),
    }
    steps, preparing = {}, {}
    for name, build in builders.items():
        print(f"preparing {name}", file=sys.stderr, flush=True)
        start = time.perf_counter()
        with contextlib.redirect_stdout(sys.stderr):
            steps[name] = functools.partial(build(), batch)
            for result in [steps[name]() for _ in range(3)]:
                for field in ("energy", "forces"):
                    limit = 1e-4 * float(expected[field].abs().max())
                    torch.testing.assert_close(result[field], expected[field], rtol=0, atol=limit)
        preparing[name] = time.perf_counter() - start
    print("timing", file=sys.stderr, flush=True)
    seconds = dict(zip(steps, timing.seconds_per_call(list(steps.values()), rounds=12, enough=5), strict=True))

    print(f"torch {torch.__version__}, mace-torch {mace.__version__}, e3nn {e3nn.__version__}, ", end="")
    print(f"{torch.get_num_threads()} threads; {len(batch['positions'])} atoms, {batch['edge_index'].shape[1]} edges\n")
    print(f"| | Energy and forces | Over {_OURS}'s time | Compiling |\n|---|--:|--:|--:|")
    for name, each in seconds.items():
        print(f"| {name} | {duration(each)} | {each / seconds[_OURS]:.2f}x | {preparing[name]:.0f} s |")


if __name__ == "__main__":
    command.run("mace_speed", main)
