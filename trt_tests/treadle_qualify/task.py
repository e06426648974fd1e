"""What every engine of a run is asked."""

import re
from dataclasses import dataclass

from treadle_common.errors import UserError

# The sampling run, as TensorRT-LLM's Grok test has it.
SAMPLING_TOKENS = 50
SAMPLING_TEMPERATURE = 0.3
SAMPLING_TOP_K = 8
SAMPLING_SEED = 0


@dataclass(frozen=True, kw_only=True)
class Task:
    """One sampled answer, then a greedy summary of each article.

    Attributes:
      prompt: the text round `{article}`.
      chat: whether each prompt is a user's message, under the model's chat template.
      samples: how many articles, from the start of the data; None for all.
      max_new_tokens: the most tokens in a summary.
      max_article_words: a longer article loses its end.
      sampling_prompt: the sampling run's prompt; None for no such run.
      timeout: the most seconds for any one command, or for one stage's requests.
    """

    prompt: str = "{article} TL;DR:"
    chat: bool = False
    samples: int | None = None
    max_new_tokens: int = 100
    max_article_words: int = 600
    sampling_prompt: str | None = "The answer to life the universe and everything is of course"
    timeout: float = 3600

    def __post_init__(self) -> None:
        if "{article}" not in self.prompt:
            raise UserError(f"the prompt must have {{article}} in it, and {self.prompt!r} has not")
        if self.samples is not None and self.samples < 2:
            raise UserError(f"samples must be at least 2, not {self.samples}")
        for name in ("max_new_tokens", "max_article_words", "timeout"):
            if not 0 < getattr(self, name) <= 1e6:
                raise UserError(f"{name} must be above 0 and at most a million, not {getattr(self, name)}")

    def cut(self, article: str) -> str:
        words = list(re.finditer(r"\S+", article))[: self.max_article_words]
        return article[: words[-1].end()]

    def prompt_for(self, article: str) -> str:
        return self.prompt.replace("{article}", self.cut(article))
