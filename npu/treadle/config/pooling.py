"""What the files of sentence-transformers say about an embedding model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from treadle.config.json_file import Config
from treadle_common.errors import UserError
from treadle_common.text_files import read_text

PoolingMode = Literal["cls", "mean", "max", "lasttoken"]

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
MODULES_FILE = "modules.json"
_POOLING, _TRANSFORMER, _MODEL = (
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
POOLING_FILES = (MODULES_FILE, _POOLING, _TRANSFORMER, _MODEL)

_MODES: tuple[PoolingMode, ...] = ("cls", "mean", "max", "lasttoken")
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_CHAINS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_OVERRIDES = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
_LENGTHS = ("processing_kwargs", "query_length", "document_length", "query_expansion", "truncate_dim")


@dataclass(frozen=True)
class PoolingConfig:
    """From a text to its vector. The defaults are those of sentence-transformers, for a model that has no files."""

    mode: PoolingMode = "mean"
    normalize: bool = False
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""


def pooling_files(mode: str) -> dict[str, str]:
    """The text of those that pool in this way, and normalise."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    return {MODULES_FILE: json.dumps(modules), _POOLING: json.dumps({"pooling_mode": mode})}


def has_pooling(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(folder))


def read_pooling(folder: Path, is_reranker: bool) -> PoolingConfig:
    transformer, model = (Config.read(folder / name, optional=True) for name in (_TRANSFORMER, _MODEL))
    for config in (transformer, model):
        if stated := [key for key in (*_OVERRIDES, *_LENGTHS) if config.values.get(key)]:
            raise UserError(f"{config.where}: {stated[0]} is not implemented")
    tasks = ["sequence-classification" if is_reranker else "feature-extraction"]
    transformer.with_defaults(transformer_task=tasks[0]).choice("transformer_task", tasks)
    listed = model.section("prompts")
    prompts = {name: listed.text(name) for name in listed}
    if (default := model.text("default_prompt_name", "")) and default not in prompts:
        raise UserError(f"{model.where}: default_prompt_name {default!r} is not among its prompts")
    modules = _modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds and kinds not in ([["Transformer"]] if is_reranker else _CHAINS):
        known = "a Transformer alone" if is_reranker else "a Transformer, a Pooling and perhaps a Normalize"
        raise UserError(f"{folder / MODULES_FILE} has the modules {', '.join(kinds)}; Treadle runs {known}")
    for (kind, path), usual in zip(modules, ("", "1_Pooling"), strict=False):
        if path != usual:
            raise UserError(f"{folder / MODULES_FILE}: the path of {kind} must be {usual!r}, not {path!r}")
    return PoolingConfig(
        _mode(Config.read(folder / _POOLING), any(prompts.values())) if "Pooling" in kinds else "mean",
        "Normalize" in kinds,
        transformer.size("max_seq_length") if "max_seq_length" in transformer else None,
        transformer.switch("do_lower_case", False),
        prompts,
        prompts.get(default, ""),
    )


def _mode(config: Config, has_prompts: bool) -> PoolingMode:
    if has_prompts and not config.switch("include_prompt", True):
        raise UserError(f"{config.where}: include_prompt must be true; leaving a prompt out is not implemented")
    older = {key.removeprefix("pooling_mode_"): key for key in config if key.startswith("pooling_mode_")}
    chosen = [_OLDER_MODES.get(name, name) for name, key in older.items() if config.switch(key, False)]
    stated = config.items("pooling_mode", str) or chosen or ["mean"]
    if len(stated) > 1 or stated[0] not in _MODES:
        raise UserError(f"{config.where}: Treadle pools by one of {', '.join(_MODES)}, not by {' and '.join(stated)}")
    return _MODES[_MODES.index(stated[0])]


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class and path. Another package's class keeps its whole name."""
    if not (path := folder / MODULES_FILE).exists():
        return []
    try:
        listed = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise UserError(f"{path} must hold a list of objects")
    modules = ((each.text("type"), each.text("path", "")) for each in (Config(each, str(path)) for each in listed))
    return [(kind.split(".")[-1] if kind.startswith("sentence_transformers.") else kind, at) for kind, at in modules]
