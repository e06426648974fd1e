"""How a model is run. Each option is declared here alone, as a flag of the commands and a keyword of `LLM`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.config.checks import check_fields
from treadle_common.flags import flag

PathLike = str | os.PathLike[str]
Quant = Literal["auto", "none", "int8", "int4"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Device = Literal["auto", "cpu", "cuda", "npu"]
BackendName = Literal["auto", "cpu", "cuda", "ascend", "reference"]
ExeMode = Literal["auto", "replay", "eager", "ge_graph", "npugraph_ex", "acl_graph"]
DrafterName = Literal["auto", "mtp", "model", "lookup"]

BATCH_SIZE, STEP_TOKENS, MEMORY_FRACTION = 64, 512, 0.85


def _count(text: str) -> Any:
    return flag(text, default=None, minimum=1)


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    recipe: Path | str | None = flag("A recipe in YAML. Flags win over it.", default=None, metavar="FILE")
    set: Sequence[str] = flag("Changes one key of the recipe, or needs none.", default=(), metavar="SECTION.KEY=VALUE")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(RecipeOptions):
    model: PathLike | None = flag(
        "A hub name, a GGUF file or owner/repo:TAG, or a folder: Hugging Face's, a checkpoint or an engine. "
        "Default: the recipe's model_path.",
        default=None,
        metavar="NAME_OR_FOLDER",
    )
    revision: str | None = flag("The hub branch, tag or commit.", default=None)
    vocab_file: Path | str | None = flag("A SentencePiece model, in place of tokenizer.json.", default=None)


@dataclass(frozen=True, kw_only=True)
class Options(SourceOptions):
    """As the user stated them. None and `auto` leave the choice to the recipe, the checkpoint or the machine."""

    quant: Quant = flag(
        "The weights' format; auto is int8 on a CPU, or a GGUF or quantised file's own.", default="auto"
    )
    dtype: Dtype = flag("The type of unquantised weights; float32 also widens the cache.", default="auto")
    device: Device = flag("Where to run; auto is the CPU.", default="auto")
    backend: BackendName = flag("The device's own kernels, or plain torch (reference).", default="auto")
    exe_mode: ExeMode = flag("eager runs operators one by one; the others replay a recorded step.", default="auto")
    threads: int | None = _count("Each rank's threads. Default: its share of the cores allowed.")
    max_context: int | None = _count("Most tokens in a sequence. Default: the model's.")
    kv_cache_bytes: int | None = _count("Most bytes in a rank's cache. Default: what fits.")
    kv_cache_dtype: Literal["auto", "int8"] = flag("int8 halves the cache, on the cpu backend.", default="auto")
    max_batch_size: int | None = _count(f"Most sequences in a replica's step. Default: {BATCH_SIZE}.")
    max_step_tokens: int | None = _count(f"Most tokens in a step; longer prompts go in chunks. Default: {STEP_TOKENS}.")
    next_n: int | None = flag("Most drafts in a request's step. Default: 0.", default=None, minimum=0, maximum=64)
    drafter: DrafterName = flag("auto is the draft model, else the MTP layer, else lookup.", default="auto")
    draft_model_path: PathLike | None = flag("A smaller model that drafts.", default=None, metavar="NAME_OR_FOLDER")
    lora: Sequence[str] = flag("A PEFT adapter, which a request may name.", default=(), metavar="NAME=FOLDER")
    chat_template: PathLike | None = flag("A Jinja file, in place of the model's own.", default=None, metavar="FILE")
    generation_config: bool = flag("Take the sampling defaults from the model's generation_config.json.", default=False)

    def __post_init__(self) -> None:
        check_fields(self)
        stated: Any = self.lora  # From Python, also a dict or a lone text.
        if isinstance(stated, Mapping):
            object.__setattr__(self, "lora", [f"{name}={folder}" for name, folder in stated.items()])
        elif isinstance(stated, str | os.PathLike):
            object.__setattr__(self, "lora", [str(stated)])


def same_flag(name: str) -> Any:
    """For a command that takes only some of the options."""
    field = Options.__dataclass_fields__[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)
