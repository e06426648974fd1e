"""KL divergence between two engines that each give only their likeliest next tokens."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from treadle_common.errors import TreadleError

TopLogprobs = Mapping[str, float]  # By the token's text.

_ARTICLES = 16
_CUTS = 16
_ROUNDING = 1e-3  # How far above 1 the probabilities may add up.
_LEAST_MASS = 1e-6  # What float32 log-probabilities cannot tell from none.


def contexts(articles: Sequence[str]) -> list[str]:
    """Beginnings of the articles, spread evenly over each, that end after a word."""
    found = []
    for article in articles[:_ARTICLES]:
        ends = [word.end() for word in re.finditer(r"\w(?=\s)", article)] or [len(article)]
        found += [article[: ends[(cut + 1) * len(ends) // (_CUTS + 1)]] for cut in range(_CUTS)]
    return list(dict.fromkeys(found))


def mean(reference: Sequence[TopLogprobs], engine: Sequence[TopLogprobs]) -> float:
    if len(reference) != len(engine):
        raise TreadleError(f"the engine gave top log-probabilities for {len(engine)} of {len(reference)} contexts")
    return fmean(map(least, reference, engine))


def least(reference: TopLogprobs, engine: TopLogprobs) -> float:
    """The smallest KL(reference || engine), in nats, that the two lists allow. NaN unless both are probabilities.

    The engine's unlisted mass is spread as the reference's is, except that no token gets more than the least likely
    one that the engine listed. Without that limit, two engines with no token in common would seem to agree.
    """
    if not all(top and all(value <= _ROUNDING for value in top.values()) for top in (reference, engine)):
        return math.nan
    p, q = ({token: math.exp(value) for token, value in top.items()} for top in (reference, engine))
    if max(sum(p.values()), sum(q.values())) > 1 + _ROUNDING:
        return math.nan
    pairs = [(p[token], q[token]) for token in p.keys() & q.keys()]
    p_rest, q_rest = 1 - sum(pair[0] for pair in pairs), 1 - sum(pair[1] for pair in pairs)
    limit = min(q.values())
    for chance in sorted((p[token] for token in p.keys() - q.keys()), reverse=True):
        if chance * q_rest <= limit * p_rest:
            break
        pairs.append((chance, limit))
        p_rest, q_rest = p_rest - chance, q_rest - limit
    pairs.append((p_rest, max(q_rest, _LEAST_MASS)))
    return sum(ours * math.log(ours / max(theirs, math.ulp(0.0) ** 0.5)) for ours, theirs in pairs if ours > 0)
