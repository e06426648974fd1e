import pytest
import torch


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Seeded, on one thread, and with no choices remembered from another test."""
    monkeypatch.setenv("TREADLE_JIT_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def compiled_wins(monkeypatch):
    """Nothing is timed: eager, which is always the first contender, is said to be the slowest."""
    monkeypatch.setattr("treadle_jit.timing.seconds_per_call", lambda steps: [2.0] + [1.0] * (len(steps) - 1))
