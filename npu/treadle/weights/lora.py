"""A LoRA adapter, as PEFT saves it."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from treadle.config.adapters import ADAPTER_CONFIG
from treadle.config.json_file import Config
from treadle_common.errors import UserError

_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Any other key that is set asks for arithmetic that is not here. Most of these say how training went, or which layers
# it chose, which the tensors show too.
_KNOWN = """
    r lora_alpha use_rslora rank_pattern alpha_pattern peft_type bias init_lora_weights base_model_name_or_path revision
    auto_mapping ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode layers_pattern
    layers_to_transform lora_dropout megatron_config megatron_core peft_version qalora_group_size runtime_config
    target_modules task_type
"""


class Factors(NamedTuple):
    """A layer's weight gains `up @ down * scale`."""

    down: Tensor
    up: Tensor
    scale: float


Adapter = dict[str, Factors]
"""By the layer's name."""


def read_adapter(folder: Path) -> Adapter:
    config, adapter, pairs = _read_config(folder), {}, dict[str, dict[str, Tensor]]()
    for name, tensor in _read_tensors(folder).items():
        if name.endswith(".base_layer.weight"):
            raise UserError(
                f"{folder} has its own copy of {name}, which Treadle does not load; if training left that as it was, "
                "save the adapter with save_embedding_layers=False"
            )
        if not (match := _FACTOR.fullmatch(name)):
            raise UserError(
                f"{folder} has the tensor {name}, and Treadle applies only lora_A and lora_B of linear layers"
            )
        if tensor.dim() != 2 or not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise UserError(f"{folder}: {name} must be a matrix of finite floats")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    for layer, pair in pairs.items():
        ranks, alphas = (
            _section_for(config, layer, "rank_pattern", "r"),
            _section_for(config, layer, "alpha_pattern", "lora_alpha"),
        )
        rank, alpha = ranks[0].size(ranks[1]), alphas[0].number(alphas[1])
        if len(pair) != 2 or (len(pair["A"]), pair["B"].shape[1]) != (rank, rank):
            raise UserError(
                f"{folder}: {layer} must have a lora_A and a lora_B of rank {rank}, as {ADAPTER_CONFIG} says"
            )
        divisor = math.sqrt(rank) if config.switch("use_rslora", False) else rank
        adapter[layer] = Factors(pair["A"], pair["B"], alpha / divisor)
    if not adapter:
        raise UserError(f"{folder / _WEIGHTS} holds no tensors")
    return adapter


def _read_config(folder: Path) -> Config:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise UserError(f"{folder} is not a folder with PEFT's {ADAPTER_CONFIG}")
    config = Config.read(folder / ADAPTER_CONFIG).with_defaults(peft_type="LORA", bias="none", r=8, lora_alpha=8)
    config.choice("peft_type", ["LORA"])
    config.choice("bias", ["none"])
    for key, value in config.values.items():
        # PiSSA and its like change the base model's weights as they start.
        changes_base = key == "init_lora_weights" and value not in (True, False, "gaussian", "eva", "orthogonal")
        if changes_base or (value and key not in _KNOWN.split()):
            asked = "DoRA (use_dora)" if key == "use_dora" else f"{key} = {value!s:.60}"
            raise UserError(
                f"{config.where}: {asked} is not implemented; merge the adapter with PEFT's merge_and_unload"
            )
    return config


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / _WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise UserError(f"{folder} has only pickled weights, which can run code when loaded; save it as safetensors")
    try:
        return safetensors.torch.load_file(folder / _WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{folder / _WEIGHTS} is missing, truncated or damaged ({error}); fetch it again") from error


def _section_for(config: Config, layer: str, patterns: str, usual: str) -> tuple[Config, str]:
    """Where a layer's own value stands: under the first pattern that ends its name, or else under the usual key."""
    for pattern in (section := config.section(patterns)):
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return section, pattern
        except re.error as error:
            raise UserError(f"{section.where}: {pattern!r} is not a regular expression: {error}") from error
    return config, usual
