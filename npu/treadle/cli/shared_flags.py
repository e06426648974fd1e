"""The flags that several subcommands take."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from treadle.cli import ranks
from treadle.configure import PathLike, configure
from treadle.settings import BackendName, Device, DrafterName, Dtype, ExeMode, Quant, Sampling, Settings
from treadle_common.flags import flag

if TYPE_CHECKING:
    from treadle.llm import LLM
    from treadle.runtime import Runtime

T = TypeVar("T")

RECIPE_REQUEST_KEYS = {
    "prompt_cap": "input_truncated_len",
    "sampling": "max_new_tokens and the sampling keys",
    "chat": "tokenizer_mode",
}
"""The settings that shape requests, with their names in a recipe. Not every command has a use for them."""


@dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    recipe: Path | None = flag("A recipe in YAML. Flags win over it.", default=None, metavar="FILE")
    set: tuple[str, ...] = flag(
        "Changes one key of the recipe, or needs none.", default=(), metavar="SECTION.KEY=VALUE"
    )


@dataclass(frozen=True, kw_only=True)
class SourceFlags(RecipeFlags):
    model: str | None = flag(
        "A hub name, or a folder: Hugging Face's, a checkpoint or an engine. Default: the recipe's model_path.",
        default=None,
        metavar="NAME_OR_FOLDER",
    )
    revision: str | None = flag("The hub branch, tag or commit.", default=None)
    vocab_file: Path | None = flag("A SentencePiece model, in place of tokenizer.json.", default=None)


@dataclass(frozen=True, kw_only=True)
class ModelFlags(SourceFlags):
    quant: Quant = flag("The weights' format; auto is int8 on a CPU and none elsewhere.", default="auto")
    dtype: Dtype = flag("The type of unquantised weights; float32 also widens the cache.", default="auto")
    device: Device = flag("Where to run; auto is the CPU.", default="auto")
    backend: BackendName = flag("The device's own kernels, or plain torch (reference).", default="auto")
    exe_mode: ExeMode = flag("eager runs operators one by one; the others replay a recorded step.", default="auto")
    threads: int | None = flag("Each rank's threads. Default: its share of the CPUs allowed.", default=None, minimum=1)
    max_context: int | None = flag("Most tokens in a sequence. Default: the model's.", default=None, minimum=1)
    kv_cache_bytes: int | None = flag("Most bytes in a rank's cache. Default: what fits.", default=None, minimum=1)
    max_batch_size: int | None = flag(
        f"Most sequences in a replica's step. Default: {Settings.max_batch_size}.", default=None, minimum=1
    )
    max_step_tokens: int | None = flag(
        f"Most tokens in a step; longer prompts go in chunks. Default: {Settings.max_step_tokens}.",
        default=None,
        minimum=1,
    )
    next_n: int | None = flag("Most drafts that a step checks for a request. Default: 0.", default=None, minimum=0)
    drafter: DrafterName = flag("auto is the draft model, else the MTP layer, else lookup.", default="auto")
    draft_model_path: str | None = flag("A smaller model that drafts.", default=None, metavar="NAME_OR_FOLDER")

    @functools.cached_property
    def configured(self) -> tuple[PathLike, Settings]:
        """The model and the settings, with the recipe merged in."""
        flags = {name: getattr(self, name) for name in ModelFlags.__dataclass_fields__}
        return configure(**{name: flags[name] for name in flags.keys() - {"revision", "vocab_file"}})

    def runtime(self, grace: float = 0, uses: Sequence[str] = ()) -> "Runtime":
        """`uses` names those of RECIPE_REQUEST_KEYS on which the command acts. See `ranks.lead` for `grace`."""
        model, settings = self.configured
        plain = Settings()
        idle = [
            key
            for name, key in RECIPE_REQUEST_KEYS.items()
            if name not in uses and getattr(settings, name) != getattr(plain, name)
        ]
        # A command that cuts prompts does so itself.
        settings = dataclasses.replace(settings, prompt_cap=None, unused=[*settings.unused, *idle])

        def load() -> "Runtime":
            with _uncollected():
                from treadle.runtime import Runtime  # A process that only starts ranks need not wait for torch.
            return Runtime(model, settings, self.revision, self.vocab_file)

        return ranks.lead(settings.plan.world_size, load, grace)

    def load(self, uses: Sequence[str] = ()) -> "LLM":
        runtime = self.runtime(uses=uses)

        from treadle.llm import LLM

        return LLM._leading(runtime)

    def load_with_input(self, read: Callable[[], T], uses: Sequence[str] = ()) -> tuple["LLM", T]:
        """Reads first, so that bad input is refused at once; but with several ranks, only rank 0 may read a pipe."""
        if self.configured[1].plan.world_size > 1:
            return self.load(uses), read()
        given = read()
        return self.load(uses), given


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Importing torch makes a mass of objects that live for ever, and the collector would walk them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _unless_recipe(text: str, default: object, **bounds: Any) -> Any:
    return flag(f"{text} Default: {default}.", default=None, **bounds)


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    max_new_tokens: int | None = _unless_recipe("Most tokens in an answer.", Sampling.max_new_tokens, minimum=1)
    temperature: float | None = _unless_recipe("0 is greedy decoding.", 0, minimum=0)
    top_k: int | None = _unless_recipe("Sample from this many likeliest tokens; 0 is all.", 0, minimum=0)
    top_p: float | None = _unless_recipe("Sample from this share of the probability.", 1, minimum=0, maximum=1)
    seed: int | None = flag("Makes sampling repeatable.", default=None)
    stop: tuple[str, ...] = flag("End the answer before this text.", default=())
    ignore_eos: bool = flag("Go on past the end-of-sequence token.", default=False)

    def over(self, recipe: Sampling) -> Sampling:
        return dataclasses.replace(recipe, **{name: value for name, value in vars(self).items() if value is not None})
