"""How a request's tokens are chosen. Each field is a flag of `generate` and `chat`, and a field of an HTTP body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.config.checks import check_fields, check_number
from treadle_common.errors import UserError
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
    regex: str | None = flag("Hold the answer to this regular expression.", default=None)
    logprobs: int | None = flag("Score each token, and this many of the likeliest.", default=None, minimum=0)

    def __post_init__(self) -> None:
        check_fields(self)
        for name, kind in (("logit_bias", Mapping), ("json_schema", Mapping), ("regex", str)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise UserError(f"{name} must be {'text' if kind is str else 'a dict'}, not {type(value).__name__}")
        for name in ("stop", "stop_token_ids"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str | int) else tuple(value or ()))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError(f"each stop string must be text that is not empty, not {self.stop!r}")
        for token_id in self.stop_token_ids:
            check_number("each of stop_token_ids", token_id, is_whole=True)
        if self.seed == -1:  # As in vLLM and llama.cpp.
            object.__setattr__(self, "seed", None)
        if self.logit_bias:
            object.__setattr__(self, "logit_bias", dict(map(_bias, self.logit_bias.items())))
        if self.json_schema is not None and self.regex is not None:
            raise UserError("give json_schema or regex, not both")
        if self.has_grammar and self.ignore_eos:
            raise UserError("ignore_eos cannot go with a schema or a regex, which ends the answer")

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None


def _bias(entry: tuple[object, float]) -> tuple[int, float]:
    """JSON's keys are text."""
    key, bias = entry
    if not str(key).isdecimal() or len(str(key)) > 18:
        raise UserError(f"the keys of logit_bias must be token ids, not {key!r}")
    check_number("each value of logit_bias", bias, False, -100, 100)
    return int(str(key)), bias
