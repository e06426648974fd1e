"""The flags that several subcommands take."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import treadle
from treadle.settings import BackendName, Device, Dtype, ExeMode, Quant, Sampling, Settings
from treadle_common.flags import flag

if TYPE_CHECKING:
    from treadle.llm import LLM
    from treadle.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class SourceFlags:
    model: str = flag("A hub name, or a folder: Hugging Face's, a checkpoint or an engine.", metavar="NAME_OR_FOLDER")
    revision: str | None = flag("The hub branch, tag or commit.", default=None)
    vocab_file: Path | None = flag("A SentencePiece model, in place of tokenizer.json.", default=None)


@dataclass(frozen=True, kw_only=True)
class ModelFlags(SourceFlags):
    quant: Quant = flag("The weights' format; auto is int8 on a CPU and none elsewhere.", default="auto")
    dtype: Dtype = flag("The type of unquantised weights; float32 also widens the cache.", default="auto")
    device: Device = flag("Where to run; auto is the CPU.", default="auto")
    backend: BackendName = flag("The C++ kernels (cpu), or plain torch (reference).", default="auto")
    exe_mode: ExeMode = flag("Replay a recorded step, or run its operators one by one.", default="replay")
    threads: int | None = flag("The kernels' threads. Default: the CPUs allowed.", default=None, minimum=1)
    max_context: int | None = flag("Most tokens in a sequence. Default: the model's.", default=None, minimum=1)
    kv_cache_bytes: int | None = flag("Most bytes in the cache. Default: what fits.", default=None, minimum=1)
    max_batch_size: int = flag("Most sequences in a step.", default=Settings.max_batch_size, minimum=1)
    max_step_tokens: int = flag(
        "Most tokens in a step; longer prompts go in chunks.", default=Settings.max_step_tokens, minimum=1
    )

    def load(self) -> "LLM":
        return treadle.LLM(**dataclasses.asdict(self))

    def runtime(self) -> "Runtime":
        return self.load()._runtime


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    max_new_tokens: int = flag("Most tokens in an answer.", default=Sampling.max_new_tokens, minimum=1)
    temperature: float = flag("0 is greedy decoding.", default=Sampling.temperature, minimum=0)
    top_k: int = flag("Sample from this many likeliest tokens; 0 is all.", default=Sampling.top_k, minimum=0)
    top_p: float = flag("Sample from this share of the probability.", default=Sampling.top_p, minimum=0, maximum=1)
    seed: int | None = flag("Makes sampling repeatable.", default=None)
    stop: tuple[str, ...] = flag("End the answer before this text.", default=())
    ignore_eos: bool = flag("Go on past the end-of-sequence token.", default=False)

    def sampling(self) -> Sampling:
        return Sampling(**dataclasses.asdict(self))
