"""Every key of both layouts: where it may stand, its type, and its one name in Treadle."""

import difflib
import typing
from dataclasses import dataclass

from treadle.config.options import Dtype, ExeMode
from treadle.config.recipe.values import ANYTHING, BOOL, LEVEL, LIST, TEXT, Kind, choice, number, whole
from treadle_common.errors import UserError

_MOST_RANKS = 1024

_MODEL, _CUSTOM, _DRAFTING = "model_config", "model_config.custom_params", "speculative_config"
_DATA, _PARALLEL, _SCHEDULER = "data_config", "parallel_config", "scheduler_config"
SECTIONS = (_MODEL, _CUSTOM, _DATA, _PARALLEL, _SCHEDULER, _DRAFTING)


@dataclass(frozen=True)
class Key:
    name: str
    kind: Kind
    paths: tuple[str, ...]
    """The nested layout's comes first."""
    idle: tuple[object, ...] = ()
    """The values, beside false and 0, that ask for nothing, or for what Treadle always does."""

    def is_idle(self, value: object) -> bool:
        return not value or str(value).lower() in (str(idle).lower() for idle in self.idle)


def _key(section: str, name: str, kind: Kind, *other_paths: str, idle: tuple[object, ...] = ()) -> Key:
    return Key(name, kind, (f"{section}.{name}", *other_paths), idle)


def _model(name: str, kind: Kind = BOOL, *aliases: str, home: str = _MODEL, idle: tuple[object, ...] = ()) -> Key:
    """Models disagree about which keys go under custom_params, so each may stand in either section."""
    paths = (f"{section}.{spelling}" for spelling in (name, *aliases) for section in (home, _MODEL, _CUSTOM))
    return Key(name, kind, tuple(dict.fromkeys(paths)), idle)


def _custom(name: str, kind: Kind = BOOL, *aliases: str, idle: tuple[object, ...] = ()) -> Key:
    return _model(name, kind, *aliases, home=_CUSTOM, idle=idle)


_SIZE = whole(1, _MOST_RANKS)
_SHARE = number(" from 0 to 1", lambda value: 0 <= value <= 1)
_TEMPERATURE = number(", 0 or more", lambda value: value >= 0)
_QUANT_MODE = choice("A16W16", "A8W8")
_PARALLEL_SIZES = """
    attn_tp_size dense_tp_size moe_tp_size shared_tp_size embed_tp_size lmhead_tp_size cp_size kvp_size pp_size
    attn_dp_size moe_ep_size moe_dp_size embed_dp_size offline_prefill_dp_group_size
"""
_MODEL_SWITCHES = """
    with_ckpt enable_profiler enable_cache_compile enable_static_kernel enable_dynamic_graph enable_weight_nz
    enable_hadamard decode_only enable_skip_guard packed_sequence skip_warm_up shared_indexer_offload enlarge_pool_size
"""
_CUSTOM_SWITCHES = """
    enable_superkernel enable_prefetch enable_mla_prolog enable_o_proj_alltoall enable_sp enable_afd enable_offload
    enable_online_mxfp8_quantization enable_flash_kda enable_fused_recurrent_kda enable_gdn_solve_triangular
    enable_mega_moe enable_mm_all_reduce_base enable_moe_bf16_mode enable_moe_stream_overlap enable_pypto
    enable_engram enable_engram_offload low_latency_tp
"""

_KEYS = (
    _key(_MODEL, "model_name", TEXT, "model_name"),
    _key(_MODEL, "model_path", TEXT, "model_path"),
    Key("draft_model_path", TEXT, ("draft_model_path", f"{_MODEL}.draft_model_path", f"{_DRAFTING}.draft_model_path")),
    _key(_MODEL, "next_n", whole(0), f"{_CUSTOM}.next_n", f"{_DRAFTING}.num_speculative_tokens"),
    _key(_MODEL, "draft_model_type", TEXT, f"{_DRAFTING}.method", idle=("none", "mtp")),
    _key(_DRAFTING, "confidence_threshold", _SHARE),
    _key(_DRAFTING, "draft_temperature", _TEMPERATURE),
    _key(_DRAFTING, "markov_lmhead_tp_size", _SIZE, idle=(1,)),
    _key(_MODEL, "exe_mode", choice(*typing.get_args(ExeMode)), "exe_mode"),
    _model("dtype", choice(*typing.get_args(Dtype))),
    _model("output_path", TEXT),
    _model("tokenizer_mode", choice("default", "chat")),
    _model("platform_version", choice("A2", "A3", "950")),
    _model("force_eplb", BOOL, "perfect_eplb"),
    _model("enable_online_split_weight", idle=(True,)),
    _model("hadamard_weight_path", TEXT),
    _model("mm_quant_mode", _QUANT_MODE, idle=("A16W16",)),
    _model("gmm_quant_mode", _QUANT_MODE, idle=("A16W16",)),
    _model("prefill_mini_batch_size", whole(0)),
    *map(_model, _MODEL_SWITCHES.split()),
    _custom("enable_multi_streams", LEVEL, "enable_multi_stream"),
    _custom("enable_limit_core", BOOL, "enable_limit_core_num"),
    _custom("enable_pa", idle=(True,)),
    _custom("micro_batch_mode", whole(0, 2)),
    _custom("moe_chunk_max_len", whole(1)),
    _custom("ngram_embed_tp_size", whole(0, _MOST_RANKS)),
    _custom("engram_tp_size", _SIZE, idle=(1,)),
    _custom("kernel_config", ANYTHING),
    _custom("num_hidden_layers", whole(0)),
    _custom("online_mxfp8_quant_layers", LIST),
    _custom("online_mxfp8_ignored_layers", LIST),
    _custom("attn_res_mode", TEXT),
    _custom("moe_ep_decode_mode", TEXT),
    *map(_custom, _CUSTOM_SWITCHES.split()),
    _key(_DATA, "dataset", TEXT, idle=("default",)),
    _key(_DATA, "dataset_path", TEXT),
    Key(
        "input_max_len",
        whole(1),
        (f"{_DATA}.input_truncated_len", f"{_DATA}.input_max_len", f"{_SCHEDULER}.input_max_len"),
    ),
    _key(_DATA, "temperature", _TEMPERATURE),
    _key(_DATA, "top_p", _SHARE),
    _key(_DATA, "top_k", whole(0)),
    _key(_DATA, "seed", whole(-(1 << 63))),
    _key(_PARALLEL, "world_size", _SIZE, "world_size"),
    _key(_PARALLEL, "o_proj_tp_size", _SIZE, f"{_PARALLEL}.oproj_tp_size"),
    *(_key(_PARALLEL, name, _SIZE, idle=(1,)) for name in _PARALLEL_SIZES.split()),
    _key(_SCHEDULER, "max_new_tokens", whole(1), f"{_DATA}.max_new_tokens"),
    _key(_SCHEDULER, "batch_size", whole(1), f"{_DATA}.batch_size"),
    _key(_SCHEDULER, "block_size", whole(1), f"{_MODEL}.pa_block_size", f"{_CUSTOM}.pa_block_size"),
    _key(_SCHEDULER, "max_prefill_tokens", whole(0)),
    _key(_SCHEDULER, "mem_fraction_static", number(" above 0, up to 1", lambda value: 0 < value <= 1)),
    _key(_SCHEDULER, "num_reserved_decode_tokens", whole(0)),
    _key(_SCHEDULER, "cp_mini_batch", whole(-1), idle=(-1,)),
    _key(_SCHEDULER, "prefill_mini_batch", whole(0)),
)
BY_NAME = {key.name: key for key in _KEYS}
_BY_PATH = {path: key for key in _KEYS for path in key.paths}


def find(path: str, is_flat: bool) -> Key:
    """Each new model brings switches of its own, so where those go, a name unlike any known one is let through."""
    if path in _BY_PATH:
        return _BY_PATH[path]
    section, _, name = path.rpartition(".")
    if (section == _CUSTOM or (is_flat and section == _MODEL)) and not _nearest(path, likeness=0.8):
        return Key(name, ANYTHING, (path,))
    if nearest := _nearest(path, likeness=0.6):
        raise UserError(f"unknown key {path}; did you mean {nearest}?")
    raise UserError(f"unknown key {path}; a model's own switch goes under {_CUSTOM}")


def _nearest(path: str, likeness: float) -> str | None:
    """Compares last names, so that a key in the wrong section is found too, and prefers the section that was typed."""

    def name(path: str) -> str:
        return path.rpartition(".")[2]

    def stem(path: str) -> str:
        return name(path).removeprefix("enable_")  # Which would make all switches look alike.

    known, section = [*SECTIONS, *_BY_PATH], path.rpartition(".")[0]
    for part, cutoff in ((name, 0.92), (stem, likeness)):
        for close in difflib.get_close_matches(part(path), set(map(part, known)), n=1, cutoff=cutoff):
            matches = [candidate for candidate in known if part(candidate) == close]
            return next((match for match in matches if match.rpartition(".")[0] == section), matches[0])
    return None
