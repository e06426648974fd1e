"""Batches of molecules, which vary in graphs, atoms and edges, through an e3nn model that is written as MACE is."""

import sys
import warnings

import pytest
import torch
from e3nn import o3
from torch import Tensor, nn
from torch.testing import assert_close

import treadle_jit as jit
from jit.tests.specimens import Block, Forces
from treadle_common.errors import UserError

pytestmark = pytest.mark.usefixtures("compiled_wins")


@torch.jit.script
def harmonics(vectors: Tensor) -> Tensor:
    return torch.cat([torch.ones([vectors.size(0), 1]), vectors], dim=1)


class References(nn.Module):
    def __init__(self):
        super().__init__()
        self.energies = nn.Buffer(torch.tensor([-1.0, -5.0]))

    def forward(self, species):
        return species @ self.energies


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.r_max, self.heads, self.references = nn.Buffer(torch.tensor(5.0)), ["Default"], References()
        with warnings.catch_warnings(action="ignore"):
            self.mix = jit.script(o3.Linear("0e+1o", "0e+1o"))  # As e3nn leaves it in the release that MACE needs.
        self.eval()

    def forward(self, data: dict[str, Tensor], scale: float = 1.0, training: bool = False) -> dict[str, Tensor]:
        positions, edges = data["positions"].requires_grad_(True), data["edge_index"]
        graphs = int(data["ptr"].numel() - 1)
        features = self.mix(harmonics((positions[edges[0]] - positions[edges[1]]) / self.r_max))
        messages = torch.cat([features[:, :1].sin(), features[:, 1:] * 2], dim=1)
        atoms = torch.zeros(len(positions), 4).scatter_add_(0, edges[1].unsqueeze(1).expand_as(messages), messages)
        energies = (atoms.square().sum(1) + self.references(data["species"])) * scale
        energy = torch.zeros(graphs).scatter_add_(0, data["batch"], energies)
        gradient = torch.autograd.grad([energy.sum()], [positions], create_graph=training)[0]
        assert gradient is not None
        return {"energy": energy.detach(), "forces": -gradient}


class Unscriptable(Potential):
    def forward(self, data, scale=1.0):
        return super().forward(data, scale)


def molecules(*atoms, edges):
    counts = torch.tensor(atoms)
    return {
        "positions": torch.randn(sum(atoms), 3),
        "species": torch.rand(sum(atoms), 2),
        "edge_index": torch.randint(sum(atoms), (2, edges)),
        "batch": torch.arange(len(atoms)).repeat_interleave(counts),
        "ptr": torch.cat([torch.zeros(1, dtype=torch.int64), counts.cumsum(0)]),
        "charge": torch.zeros(len(atoms)),
    }


def optimize(model, *others, backend="torchscript"):
    checks = [molecules(4, 2, 5, edges=30), *others]
    return jit.optimize(model, molecules(3, 5, edges=20), check_args=checks, backends=[backend], progress=False)


@pytest.mark.parametrize(
    "backend", ["torchscript", "static_runtime", pytest.param("aot_inductor", marks=pytest.mark.slow)]
)
def test_saved_code_serves_any_molecules_atoms_and_edges(backend, tmp_path):
    model = Unscriptable()
    jit.save(optimize(model, molecules(1, edges=0), molecules(4, edges=6), backend=backend), tmp_path / "model.tjit")
    loaded = jit.load(tmp_path / "model.tjit")
    for atoms in [(9,), (4, 5), (2, 3, 2, 7, 1)]:
        for edges in (0, 1, 2, 50):
            batch = molecules(*atoms, edges=edges)
            assert_close(loaded(batch), model(batch))
    assert not {"int", "len"} & vars(sys.modules[__name__]).keys()
    assert isinstance(harmonics, torch.jit.ScriptFunction)
    with pytest.raises(UserError, match=r"right where data\['positions'\].shape\[0\] is 1 and .*check_args"):
        loaded(molecules(1, edges=5))
    with pytest.raises(UserError, match="references cannot be called alone"):
        loaded.references(torch.eye(2))


@pytest.mark.slow
def test_torch_compile_takes_batches_that_vary():
    model = Potential()
    fast = optimize(model, backend="torch_compile")
    assert jit.get_report(fast).backend == "torch_compile", jit.get_report(fast)
    batch = molecules(2, 3, 2, 7, 1, edges=50)
    assert_close(fast(batch), model(batch))


def test_a_loaded_model_stands_in_for_its_source(tmp_path):
    model, batch = Potential(), molecules(2, 2, 2, 3, edges=11)
    fast = optimize(model)
    jit.save(fast, tmp_path / "model.tjit")
    loaded = jit.load(tmp_path / "model.tjit").to("cpu")
    assert (loaded.r_max, loaded.heads, loaded.training) == (5, ["Default"], False)
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close(loaded.references(batch["species"]), model.references(batch["species"]))

    model.mix.weight.data.normal_()
    loaded.load_state_dict(model.state_dict(), assign=True)
    with warnings.catch_warnings(action="error"):
        assert_close(loaded(batch, 1.0), model(batch))
        assert_close(loaded(training=False, data=batch), model(batch))
    with pytest.warns(UserWarning, match="plain TorchScript.*the example had scale=1.0, not 3.0"):
        assert_close(loaded(batch, scale=3.0), model(batch, scale=3.0))
    assert_close(loaded(lone := molecules(1, edges=0)), model(lone))
    with pytest.raises(UserError, match="data lacks 'ptr'"):
        loaded({name: tensor for name, tensor in batch.items() if name != "ptr"})
    with pytest.raises(UserError, match="must keep the dtype"):
        loaded.double()(batch)

    jit.save(fast, tmp_path / "model.pt", torchscript=True)
    plain = torch.jit.load(tmp_path / "model.pt")
    assert plain.r_max == 5
    assert_close(plain(batch, 2.0), model(batch, 2.0))


def test_a_module_that_cannot_be_scripted_makes_no_torchscript_file(tmp_path):
    fast = jit.optimize(Unscriptable(), molecules(3, edges=4), backends=[], progress=False)
    with pytest.raises(jit.CompileError, match="nothing was saved: cannot script the root"):
        jit.save(fast, tmp_path / "model.pt", torchscript=True)
    assert not list(tmp_path.glob("*model*"))


def test_a_size_that_the_model_fixes_is_named_by_its_axis():
    class Looping(Forces):
        def forward(self, x, ptr):
            return [Forces.forward(self, x)["forces"] * index for index in range(len(ptr))][-1]

    calls = [(torch.randn(5, 4), torch.arange(count)) for count in (3, 4)]
    fast = jit.optimize(Looping().eval(), calls[0], check_args=calls[1:], backends=["torchscript"], progress=False)
    reason = "its code does not hold where ptr.shape[0] is 4: it needs ptr.shape[0] == 3"
    assert jit.get_report(fast).attempts[0].reason == reason


def test_int_may_still_be_a_dtype():
    class Counting(Forces):
        def forward(self, x):
            return super().forward(x)["forces"] + torch.ones(x.shape[0], 1, dtype=int)

    fast = jit.optimize(Counting().eval(), torch.randn(3, 4), backends=["torchscript"], progress=False)
    assert jit.get_report(fast).accepts == "(float32[n0, 4])"


def test_being_wrong_with_one_edge_costs_only_that():
    class Sum(Block):
        def forward(self, x, edges):
            return super().forward(x) + edges.sum()

    class WrongWithOneEdge(jit.Backend):
        name = "wrong"

        def compile(self, job):
            def run(*tensors):
                served.append(edges := len(tensors[-1]))
                return [job.function(*tensors)[0] + (edges == 1)]

            return jit.Compiled(run)

    served, module = [], Sum()
    checks = [(torch.randn(1, 4), torch.ones(0))]
    fast = jit.optimize(module, (torch.randn(3, 4), torch.ones(5)), check_args=checks, backends=[WrongWithOneEdge()])
    served.clear()
    with torch.no_grad():
        for edges in (0, 1, 2):
            assert_close(fast(x := torch.randn(9, 4), torch.ones(edges)), module(x, torch.ones(edges)))
    assert served == [0, 2]
