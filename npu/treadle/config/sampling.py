"""How a request's tokens are chosen. Each field is a flag of `generate` and `chat`, and a field of an HTTP body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.config.checks import check_fields, check_number
from treadle.config.json_file import Config
from treadle_common.errors import UserError, located
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose tokens, and when to stop. The default is greedy decoding."""

    max_new_tokens: int = flag("Most tokens in an answer.", default=256, minimum=1)
    temperature: float = flag("0 takes the likeliest token.", default=0.0, minimum=0)
    top_k: int = flag("Keep this many of the likeliest tokens; 0 keeps all.", default=0, minimum=0)
    top_p: float = flag("Then the fewest that hold this share of the probability.", default=1.0, minimum=0, maximum=1)
    min_p: float = flag("Then those with this share of the best one's probability.", default=0.0, minimum=0, maximum=1)
    seed: int | None = flag(
        "Makes sampling repeatable. Without it, or with -1, each prompt draws its own.", default=None
    )
    stop: Sequence[str] = flag("End the answer before this text.", default=())
    stop_token_ids: Sequence[int] = flag("End the answer at this token.", default=(), minimum=0)
    ignore_eos: bool = flag("Go on past the end-of-sequence token.", default=False)
    repetition_penalty: float = flag(
        "Divides the logits of tokens seen so far.", default=1.0, minimum=0.01, maximum=100
    )
    presence_penalty: float = flag("Comes off the logits of the answer's tokens.", default=0.0, minimum=-2, maximum=2)
    frequency_penalty: float = flag("The same, for each time that one came.", default=0.0, minimum=-2, maximum=2)
    logit_bias: Mapping[int, float] | None = flag('Added to the logits of token ids, as in {"7": -100}.', default=None)
    json_schema: Mapping[str, Any] | None = flag("Hold the answer to this JSON schema.", default=None)
    strict: bool = flag("An object of the schema gets no keys but its properties, unless it says so.", default=False)
    regex: str | None = flag("Hold the answer to this regular expression.", default=None)
    choice: Sequence[str] = flag("Hold the answer to one of these texts.", default=())
    grammar: str | None = flag("Hold the answer to this grammar, in Lark's notation or GBNF.", default=None)
    skip_special_tokens: bool = flag("Leave special tokens out of the text.", default=True)
    adapter: str | None = flag("The name of one of the --lora adapters.", default=None, metavar="NAME")
    logprobs: int | None = flag("Score each token, and this many of the likeliest.", default=None, minimum=0)

    def __post_init__(self) -> None:
        check_fields(self)
        kinds = {"logit_bias": Mapping, "json_schema": Mapping, "regex": str, "grammar": str, "adapter": str}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise UserError(f"{name} must be {'text' if kind is str else 'a dict'}, not {type(value).__name__}")
        for name in ("stop", "stop_token_ids", "choice"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str | int) else tuple(value or ()))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError(f"each stop string must be text that is not empty, not {self.stop!r}")
        if not all(isinstance(text, str) for text in self.choice):
            raise UserError(f"each choice must be text, not {self.choice!r:.200}")
        for token_id in self.stop_token_ids:
            check_number("each of stop_token_ids", token_id, is_whole=True)
        if self.seed == -1:  # As in vLLM and llama.cpp.
            object.__setattr__(self, "seed", None)
        if self.logit_bias:
            object.__setattr__(self, "logit_bias", dict(map(_bias, self.logit_bias.items())))
        if len(stated := self._constraints()) > 1:
            raise UserError(f"give {stated[0]} or {stated[1]}, not both")
        if self.has_grammar and self.ignore_eos:
            raise UserError("ignore_eos cannot go with a schema, a regex, a choice or a grammar, which ends the answer")

    @property
    def has_grammar(self) -> bool:
        return bool(self._constraints())

    def _constraints(self) -> list[str]:
        return [name for name in ("json_schema", "regex", "choice", "grammar") if getattr(self, name) not in (None, ())]


def checkpoint_defaults(folder: Path) -> dict[str, Any]:
    """The fields of `Sampling` that generation_config.json states. With `do_sample` false, the temperature is 0."""
    config = Config.read(folder / "generation_config.json", optional=True)
    names = ("temperature", "top_p", "min_p", "repetition_penalty")
    stated: dict[str, Any] = {name: config.number(name) for name in names if name in config}
    stated |= {name: config.size(name, least=0) for name in ("top_k", "max_new_tokens") if name in config}
    if "do_sample" in config:
        stated["temperature"] = stated.get("temperature", 1.0) * config.switch("do_sample", False)
    with located(config.where):
        Sampling(**stated)
    return stated


def _bias(entry: tuple[object, float]) -> tuple[int, float]:
    """JSON's keys are text."""
    key, bias = entry
    if not str(key).isdecimal() or len(str(key)) > 18:
        raise UserError(f"the keys of logit_bias must be token ids, not {key!r}")
    check_number("each value of logit_bias", bias, False, -100, 100)
    return int(str(key)), bias
