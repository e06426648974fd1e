"""mace-torch itself, which is not in the lock. test_graphs.py covers the same ground without it."""

import numpy
import pytest
import torch
from torch.testing import assert_close

import treadle_jit as jit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled_wins"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def model():
    pytest.importorskip("mace", reason="needs mace-torch")
    from jit.benchmarks.mace_speed import build_model

    return build_model(channels=4).eval()


def batch(*names):
    from ase.build import molecule
    from mace import data, tools

    table = tools.AtomicNumberTable([1, 6, 7, 8])
    graphs = [data.AtomicData.from_config(data.config_from_atoms(molecule(name)), table, 5.0) for name in names]
    return tools.torch_geometric.Batch.from_data_list(graphs).to_dict()


def answers(model):
    from ase.build import bulk, molecule
    from mace.calculators import MACECalculator

    calculator, found = MACECalculator(models=[model], default_dtype="float32"), []
    for atoms in (molecule("C6H6"), molecule("O"), molecule("CO"), bulk("C", cubic=True)):
        atoms.rattle(0.05)
        calculator.calculate(atoms)
        found.append({name: numpy.float32(calculator.results[name]) for name in ("energy", "forces", "stress")})
    return found


@pytest.mark.parametrize("backend", ["torchscript", "static_runtime", "aot_inductor"])
def test_compiled_code_serves_other_batches_and_the_calculator(model, backend, tmp_path, recwarn):
    checks = [batch("NH3", "C2H6", "CO"), batch("CH3OH"), batch("O")]
    fast = jit.optimize(model, batch("H2O", "CH4"), {"compute_stress": True}, check_args=checks, backends=[backend])
    assert jit.save(fast, tmp_path / "mace.tjit") == backend
    loaded, names = jit.load(tmp_path / "mace.tjit"), ("H2", "N2", "HCN", "C2H4", "H2O")
    assert_close(loaded(batch(*names), compute_stress=True), model(batch(*names), compute_stress=True))
    assert_close(answers(loaded), answers(model))
    assert not [warning for warning in recwarn if "plain TorchScript" in str(warning.message)]


def test_the_calculator_takes_a_model_that_was_compiled_for_other_calls(model, tmp_path):
    checks = [(batch("NH3", "C2H6", "CO"),)]
    fast = jit.optimize(model, (batch("H2O", "CH4"),), check_args=checks, backends=["torchscript"])
    jit.save(fast, tmp_path / "mace.tjit")
    with pytest.warns(UserWarning, match="compute_stress=False, not True"):
        assert_close(answers(jit.load(tmp_path / "mace.tjit")), answers(model))


def test_the_wrapper_for_lammps_is_read_by_torch_alone(model, tmp_path):
    from mace.calculators import LAMMPS_MACE

    wrapper = LAMMPS_MACE(model).eval()
    fast = jit.optimize(wrapper, (batch("H2O"), torch.ones(3), True), backends=[])
    jit.save(fast, tmp_path / "lammps.pt", torchscript=True)
    plain, local = torch.jit.load(tmp_path / "lammps.pt"), torch.tensor([1.0, 1, 1, 0, 0])
    assert (plain.r_max, plain.num_interactions, plain.atomic_numbers.tolist()) == (5, 2, [1, 6, 7, 8])
    for virials in (False, True):
        assert_close(plain(batch("CH4"), local, virials), wrapper(batch("CH4"), local, virials))
