"""The command lines of the examples' convert_checkpoint.py scripts."""

import os
import shutil
from typing import Any

from treadle_qualify.upstream.calls import Word
from treadle_qualify.upstream.venv import Venv, venv_check_call

_ENCODER_DECODERS = ("t5", "bart", "ul2", "wmt", "nougat", "pix2struct")


def convert_weights(
    llm_venv: Venv | None,
    example_root: Word,
    cmodel_dir: Word,
    model: str,
    model_path: Word,
    quant_ckpt_path: Word | None = None,
    data_type: str = "float16",
    gpus: int = 1,
    tp_size: int | None = None,
    pp_size: int | None = None,
    model_type: str | None = None,
    use_parallel_embedding: bool = False,
    embedding_sharding_dim: int = 0,
    load_by_shard: bool = False,
    int8_kv_cache: bool = False,
    use_weight_only: bool = False,
    workers: int = 1,
    processes: int | None = None,
    smoothquant: float = 0,
    per_channel: bool = False,
    per_token: bool = False,
    fp8_kv_cache: bool = False,
    enable_fp8: bool = False,
    weight_only_precision: str | None = None,
    per_group: bool = False,
    batch_size: int = 8,
    multimodal: bool = False,
    ckpt_type: str = "hf",
    load_model_on_cpu: bool = False,
    **kwargs: Any,
) -> Any:
    """Converts afresh and returns the checkpoint's folder. With no `llm_venv`, returns the command and the folder.

    Any other keyword becomes a flag, except `timeout`, which is in seconds.
    """
    tp_size = gpus if tp_size is None else tp_size
    pp_size = max(gpus // tp_size, 1) if pp_size is None else pp_size
    by_type = os.path.join(cmodel_dir, model, data_type)
    flags: dict[str, Any] = {
        "model_dir": model_path,
        "output_dir": os.path.join(by_type, f"{tp_size * pp_size}-gpu"),
        "dtype": data_type,
        "tp_size": tp_size,
        "pp_size": pp_size,
    }
    if "gpt2" not in model and any(family in model for family in _ENCODER_DECODERS):
        flags |= {"output_dir": by_type, "model_type": model_type, "nougat": "nougat" in model}
    else:
        flags |= _family_flags(model, flags, ckpt_type)
    timeout = kwargs.pop("timeout", None)
    requested = {
        "use_parallel_embedding": use_parallel_embedding,
        "embedding_sharding_dim": embedding_sharding_dim if use_parallel_embedding else None,
        "load_by_shard": load_by_shard,
        "load_model_on_cpu": load_model_on_cpu,
        "workers": workers if workers > 1 else None,
        "int8_kv_cache": int8_kv_cache,
        "use_weight_only": use_weight_only,
        "weight_only_precision": weight_only_precision,
        "processes": processes,
        "smoothquant": smoothquant or None,
        "per_channel": per_channel,
        "per_token": per_token,
        "enable_fp8": enable_fp8,
        "fp8_kv_cache": fp8_kv_cache,
        "quant_ckpt_path": quant_ckpt_path,
        "per_group": per_group,
    }
    command = [f"{example_root}/convert_checkpoint.py", *as_flags(flags), *as_flags(requested), *as_flags(kwargs)]
    folder = flags["output_dir"]
    if not llm_venv:
        return command, folder
    # The folder's name leaves out the quantisation and the split, so it may hold another conversion's files.
    if os.path.exists(earlier := os.path.join(llm_venv.get_working_directory(), folder)):
        shutil.rmtree(earlier)
    venv_check_call(llm_venv, command, timeout=timeout)
    return folder


def as_flags(values: dict[str, Any]) -> list[str]:
    """True is a bare flag, and False and None are no flag."""
    given = {name: value for name, value in values.items() if value is not False and value is not None}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def _family_flags(model: str, generic: dict[str, Any], ckpt_type: str) -> dict[str, Any]:
    """How a family's script differs from the generic one. The words in a test's name for its model choose."""
    flags: dict[str, Any] = {}
    if "gpt2" in model:
        if "next" in model:
            flags = {"model_dir": None, "nemo_ckpt_path": generic["model_dir"]}
        flags |= {"smoothquant": 0.5 if "smooth" in model else None, "int8_kv_cache": "kv" in model and "int8" in model}
    elif "llama" in model:
        if "meta-ckpt" in model:
            flags = {"model_dir": None, "meta_ckpt_dir": generic["model_dir"]}
        if "code_llama" in model:
            flags |= {"rotary_base": 1000000, "vocab_size": 32016 if "code_llama_1gpu" in model else 32000}
        for precision, group_size in (("int4_gptq", None), ("int8_gptq", 64), ("int4_awq", 128)):
            if precision.replace("int4_awq", "awq") in model:
                flags |= {"use_weight_only": True, "weight_only_precision": precision, "group_size": group_size}
                flags |= {"per_group": "gptq" in precision}
        flags["use_fp8"] = "finegrained_fp8" in model
    elif "recurrentgemma" in model:
        flags = {"tp_size": None, "pp_size": None, "world_size": generic["tp_size"], "ckpt_type": ckpt_type}
    elif "bert" in model.lower():
        flags = {"pp_size": None, "model": model}
    elif "mamba" in model or "granite" in model.lower():
        flags = {"pp_size": None}
    return flags
