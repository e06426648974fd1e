"""cann-recipes-infer's helper functions, under their own names. They need no Ascend software until a switch is on.

Signatures, in-place updates, mask conventions and dtypes are upstream's. docs/recipes.md lists what differs.
"""

from treadle.common_utils.ascend import (
    FakeContextManager,
    limit_core_num,
    npu_prefetch,
    npu_stream_switch,
    npu_wait_tensor,
    record_event,
    record_stream,
    set_exe_mode,
    superkernel_scope,
    wait_event,
)
from treadle.common_utils.settings import (
    MicroBatchMode,
    check_common_parallel_settings,
    override,
    read_yaml,
    update_common_vars,
    update_settings,
)
from treadle.common_utils.sizes import align_memory, align_up, ceil_div
from treadle.common_utils.tensors import get_decode_mask, get_had_pow2, get_init_attn_mask, weight_dequant
from treadle.common_utils.timing import obtain_mtp_stats, process_infer_time
from treadle.common_utils.tokens import detokenize_outputs, remove_eos_right, remove_padding_left

__all__ = [
    "FakeContextManager",
    "MicroBatchMode",
    "align_memory",
    "align_up",
    "ceil_div",
    "check_common_parallel_settings",
    "detokenize_outputs",
    "get_decode_mask",
    "get_had_pow2",
    "get_init_attn_mask",
    "limit_core_num",
    "npu_prefetch",
    "npu_stream_switch",
    "npu_wait_tensor",
    "obtain_mtp_stats",
    "override",
    "process_infer_time",
    "read_yaml",
    "record_event",
    "record_stream",
    "remove_eos_right",
    "remove_padding_left",
    "set_exe_mode",
    "superkernel_scope",
    "update_common_vars",
    "update_settings",
    "wait_event",
    "weight_dequant",
]
