"""Published encoders, against sentence-transformers."""

import pytest
import sentence_transformers
import torch

from npu.tests import real_model
from treadle import LLM

pytestmark = pytest.mark.slow

EXACT = {"quant": "none", "dtype": "float32"}
PROSE = [
    "How did a sewing machine run before electricity?",
    "A treadle is a lever worked by the foot. Before electric motors, it drove looms, lathes and sewing machines.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 km\u00b2; \u6771\u4eac has more.",
    "",
    "  Spaces,\tand CAPITALS\r\n",
]
PROSE += [" ".join(PROSE[:3] * count) for count in (1, 3, 6, 20)]


@pytest.mark.parametrize(
    ("name", "repository"),
    [("sentence-transformers/all-MiniLM-L6-v2", "all_minilm"), ("intfloat/e5-small-v2", "e5_small")],
)
def test_a_real_embedding_model(name, repository):
    folder = real_model.folder(name, repository)
    expected = sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(
        PROSE, convert_to_tensor=True
    )
    torch.testing.assert_close(LLM(folder, **EXACT).embed(PROSE), expected, atol=1e-4, rtol=0)
    assert torch.cosine_similarity(LLM(folder).embed(PROSE), expected).min() >= 0.999


def test_a_real_reranker():
    folder = real_model.folder("cross-encoder/ms-marco-MiniLM-L6-v2", "ms_marco_minilm")
    model = sentence_transformers.CrossEncoder(str(folder), device="cpu")
    expected = model.predict([(PROSE[0], text) for text in PROSE], activation_fn=torch.nn.Identity()).tolist()
    assert LLM(folder, **EXACT).rerank(PROSE[0], PROSE) == pytest.approx(expected, abs=1e-4)
    assert (
        torch.cosine_similarity(torch.tensor(LLM(folder).rerank(PROSE[0], PROSE)), torch.tensor(expected), 0) >= 0.999
    )
