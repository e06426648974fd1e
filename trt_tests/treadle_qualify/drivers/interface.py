"""What the pipeline asks of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from treadle_qualify.job import Job


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What an engine produced. None means not measured, which fails a gate that needs the figure.

    Attributes:
      summaries: the greedy answer to each of the job's prompts.
      sampled: the sampling run's answer.
      tokens_per_second: the summaries' tokens over their time, without the loading of the model.
      perplexity: on the articles.
      baseline_perplexity: the same figure from a baseline that the driver ran itself.
      kl_divergence: the mean from that baseline's predictions, in nats.
      own_rouge: scores from 0 to 100 that the engine's own script printed.
      top_logprobs: after each of the job's contexts, the likeliest next tokens' log-probabilities, by their text.
    """

    summaries: Sequence[str]
    sampled: str | None = None
    tokens_per_second: float | None = None
    perplexity: float | None = None
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None
    own_rouge: Mapping[str, float] = field(default_factory=dict)
    top_logprobs: Sequence[Mapping[str, float]] = ()


class Driver(Protocol):
    """Takes one engine through its stages. Its `str` names it in reports."""

    def run(self, job: Job) -> Measurement: ...
