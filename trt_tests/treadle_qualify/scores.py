"""ROUGE from 0 to 100, sample by sample. A mean of these is the same every time, which a bootstrap's is not."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

METRICS = ("rouge1", "rouge2", "rougeL")
_WRONG_ARTICLES = 8


def rouge(metric: str, answers: Sequence[str], summaries: Sequence[str]) -> list[float]:
    """Each answer's F1 against its summary, without stemming."""
    score = _scorer(metric).score
    return [100.0 * score(summary, answer)[metric].fmeasure for answer, summary in zip(answers, summaries, strict=True)]


def wrong_article_rouge1(answers: Sequence[str], summaries: Sequence[str]) -> list[float]:
    """Each answer's mean ROUGE-1 against the summaries of other articles, spread over the data.

    Every summary is used equally often, so a constant answer has exactly the mean that it has on the right articles.
    """
    count = len(summaries)
    others = min(_WRONG_ARTICLES, count - 1)
    shifts = [count * step // (others + 1) for step in range(1, others + 1)]
    rounds = [rouge("rouge1", answers, [*summaries[shift:], *summaries[:shift]]) for shift in shifts]
    return [statistics.fmean(scores) for scores in zip(*rounds, strict=True)]


@functools.cache
def _scorer(metric: str) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Left to choose its tokenizer, it logs that through absl, which sets up the root logger.
    return rouge_scorer.RougeScorer([metric], tokenizer=tokenizers.DefaultTokenizer(use_stemmer=False))
