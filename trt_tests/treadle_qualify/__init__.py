"""A pytest plugin that takes an inference engine from checkpoint to accuracy gate. docs/qualify.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle_qualify.drivers.interface import Driver as Driver
    from treadle_qualify.drivers.interface import Measurement as Measurement
    from treadle_qualify.drivers.server import OpenAIServer as OpenAIServer
    from treadle_qualify.drivers.tensorrt_llm import TensorRTLLM as TensorRTLLM
    from treadle_qualify.drivers.treadle import Treadle as Treadle
    from treadle_qualify.job import Job as Job
    from treadle_qualify.marks import get_device_count as get_device_count
    from treadle_qualify.marks import get_device_memory as get_device_memory
    from treadle_qualify.marks import get_sm_version as get_sm_version
    from treadle_qualify.marks import skip_fp4_pre_blackwell as skip_fp4_pre_blackwell
    from treadle_qualify.marks import skip_fp8_pre_ada as skip_fp8_pre_ada
    from treadle_qualify.marks import unmet as unmet
    from treadle_qualify.named_marks import skip_nvlink_inactive as skip_nvlink_inactive
    from treadle_qualify.named_marks import skip_post_blackwell as skip_post_blackwell
    from treadle_qualify.named_marks import skip_pre_ada as skip_pre_ada
    from treadle_qualify.named_marks import skip_pre_blackwell as skip_pre_blackwell
    from treadle_qualify.named_marks import skip_pre_hopper as skip_pre_hopper
    from treadle_qualify.task import Task as Task
    from treadle_qualify.upstream.calls import call as call
    from treadle_qualify.upstream.calls import check_call as check_call
    from treadle_qualify.upstream.calls import check_output as check_output
    from treadle_qualify.upstream.convert import convert_weights as convert_weights
    from treadle_qualify.upstream.scripts import generate_summary_cmd as generate_summary_cmd
    from treadle_qualify.upstream.scripts import parse_output as parse_output
    from treadle_qualify.upstream.scripts import similar as similar
    from treadle_qualify.upstream.venv import llm_models_root as llm_models_root
    from treadle_qualify.upstream.venv import venv_check_call as venv_check_call
    from treadle_qualify.upstream.venv import venv_check_output as venv_check_output
    from treadle_qualify.upstream.venv import venv_mpi_check_call as venv_mpi_check_call
    from treadle_qualify.upstream.venv import venv_mpi_check_output as venv_mpi_check_output

pytest_plugins = ["treadle_qualify.plugin", "treadle_qualify.fixtures"]

# Every pytest run on the machine imports this module, so each name is imported on first use. For the same reason
# there is no __dir__: pytest would look at every name that it listed.
_HOMES = {
    "drivers.interface": ("Driver", "Measurement"),
    "drivers.server": ("OpenAIServer",),
    "drivers.tensorrt_llm": ("TensorRTLLM",),
    "drivers.treadle": ("Treadle",),
    "job": ("Job",),
    "marks": (
        "get_device_count",
        "get_device_memory",
        "get_sm_version",
        "skip_fp4_pre_blackwell",
        "skip_fp8_pre_ada",
        "unmet",
    ),
    "named_marks": (
        "skip_nvlink_inactive",
        "skip_post_blackwell",
        "skip_pre_ada",
        "skip_pre_blackwell",
        "skip_pre_hopper",
    ),
    "task": ("Task",),
    "upstream.calls": ("call", "check_call", "check_output"),
    "upstream.convert": ("convert_weights",),
    "upstream.scripts": ("generate_summary_cmd", "parse_output", "similar"),
    "upstream.venv": (
        "llm_models_root",
        "venv_check_call",
        "venv_check_output",
        "venv_mpi_check_call",
        "venv_mpi_check_output",
    ),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
