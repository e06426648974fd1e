"""Each gate is shown an engine that must fail it, and the tests' stated error rates are measured."""

import codecs
import math
import random
import types
from statistics import fmean

import pytest
import scipy.stats

from treadle_common.errors import UserError
from treadle_qualify import Measurement, OpenAIServer, Task, Treadle, dataset, gates, scores, student

SAMPLES = dataset.read(dataset.SHIPPED)
# An article's first sentence is a fair summary of it.
LEADS = [sample.article.partition(". ")[0] for sample in SAMPLES]
CONSTANT = "a the of and to in after for its has will"


def scored(summaries=LEADS, **figures):
    return gates.Scored(SAMPLES, Measurement(summaries=summaries, **figures))


def failed(engine):
    checks = [gates.Rouge(15), gates.WrongArticle(), gates.Paired(), gates.Agreement()]
    return [verdict.gate for gate in checks if not (verdict := gate.judge(engine, scored())).passed]


def test_a_sound_engine_passes():
    assert failed(scored()) == []


def test_a_constant_answer_passes_rouge_alone():
    engine = scored([CONSTANT] * len(SAMPLES))
    assert failed(engine) == ["wrong article", "paired ROUGE-1", "agreement"]
    assert fmean(engine.wrong_article_rouge1) == pytest.approx(fmean(engine.rouge["rouge1"]))


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_answers_fail(seed):
    answers = random.Random(seed).sample(LEADS, len(LEADS))
    assert {"wrong article", "paired ROUGE-1", "agreement"} <= set(failed(scored(answers)))


def test_silence_fails_even_against_silence():
    silent = scored([""] * len(SAMPLES))
    assert len(failed(silent)) == 4
    assert not gates.Agreement().judge(silent, silent).passed
    assert not any(gates.sampling_verdict(answer).passed for answer in (None, "", " \n"))


def test_rouge_is_f1_from_0_to_100_without_stemming():
    answer, summary = ["The cats sat on the mat."], ["the cat sat on a mat today"]
    # They share 4 of 6 and 7 words, and 1 of 5 and 6 pairs.
    values = [scores.rouge(metric, answer, summary)[0] for metric in scores.METRICS]
    assert values == pytest.approx([800 / 13, 200 / 11, 800 / 13])


def test_the_figure_is_the_plain_mean_and_must_be_strictly_above():
    half = scored([sample.summary * (index % 2) for index, sample in enumerate(SAMPLES)])
    verdict = gates.Rouge(50, "rouge2").judge(half, None)
    assert (verdict.value, verdict.passed, gates.Rouge(49.9).judge(half, None).passed) == (50, False, True)


@pytest.mark.parametrize("figure", [None, math.nan, math.inf, -math.inf, "2.0", True])
def test_a_figure_that_is_not_a_finite_number_fails(figure):
    good = {"perplexity": 2.0, "baseline_perplexity": 2.0, "kl_divergence": 0.0, "tokens_per_second": 2.0}
    checks = [gates.Perplexity(), gates.Perplexity(most=9), gates.KLDivergence(2), gates.Speed(0.1), gates.Rouge(1)]
    sound = scored(**good)
    broken = scored(
        **good | {"perplexity": figure, "kl_divergence": figure, "tokens_per_second": figure},
        own_rouge={"rouge1": figure},
    )
    assert all(gate.judge(sound, sound).passed for gate in checks)
    assert not any(gate.judge(broken, sound).passed for gate in checks)
    assert not gates.Speed(0.1).judge(sound, broken).passed
    assert not gates.Perplexity().judge(scored(perplexity=2.0), scored(perplexity=figure)).passed


@pytest.mark.parametrize("figure", [1.0, 0.0, -3.0])
def test_an_impossibly_good_figure_fails(figure):
    engine = scored(perplexity=figure, baseline_perplexity=20.0, kl_divergence=figure - 2)
    for gate in (gates.Perplexity(), gates.Perplexity(most=9), gates.KLDivergence()):
        assert not gate.judge(engine, None).passed
    assert gates.KLDivergence().judge(scored(kl_divergence=-1e-8), None).passed


def test_a_broken_reference_does_not_buy_a_pass():
    silent = scored([""] * len(SAMPLES))
    for engine in (silent, scored([CONSTANT] * len(SAMPLES))):
        verdict = gates.Paired().judge(engine, silent)
        assert (verdict.passed, "the reference scores 0.00" in verdict.detail) == (False, True)


def test_limits():
    engine = scored(perplexity=11.0, kl_divergence=0.1, tokens_per_second=30.0, own_rouge={"rouge1": 14.0})
    reference = scored(perplexity=10.0, tokens_per_second=20.0)
    for passing, failing in [
        (gates.Perplexity(1.11), gates.Perplexity(1.09)),
        (gates.Perplexity(most=11.1), gates.Perplexity(most=11)),
        (gates.KLDivergence(0.11), gates.KLDivergence(0.09)),
        (gates.Speed(1.5), gates.Speed(1.51)),
        (gates.Rouge(13), gates.Rouge(15)),
    ]:
        assert (passing.judge(engine, reference).passed, failing.judge(engine, reference).passed) == (True, False)
    assert not gates.Rouge().judge(scored(own_rouge={"rouge1": 2500.0}), None).passed


@pytest.mark.parametrize(
    "make",
    [
        lambda: gates.Rouge(0.15),
        lambda: gates.Rouge(math.nan),
        lambda: gates.Rouge(150),
        lambda: gates.Rouge(15, "bleu"),
        lambda: gates.Agreement(90),
        lambda: gates.Paired(alpha=5),
        lambda: gates.Perplexity(0.05),
        lambda: gates.KLDivergence(math.inf),
        lambda: gates.Speed(0),
        lambda: Task(prompt="Summarize:"),
        lambda: Task(samples=0),
        lambda: Treadle("model", launcher="torchrun"),
        lambda: OpenAIServer(command=["serve", "{port}"], concurrency=0),
        lambda: Task(timeout=math.inf),
    ],
)
def test_a_limit_on_the_wrong_scale_is_refused(make):
    with pytest.raises(UserError):
        make()


@pytest.mark.parametrize("freedom", [1, 2, 3, 8, 31, 199, 5000])
def test_quantiles_against_scipy(freedom):
    for probability in (0.6, 0.8, 0.99, 0.999):
        assert student.quantile(probability, freedom) == pytest.approx(scipy.stats.t.ppf(probability, freedom))


def with_scores(values):
    return types.SimpleNamespace(rouge={"rouge1": values})


def test_the_paired_test_has_the_error_rates_that_it_states():
    generator, gate, reference = random.Random(0), gates.Paired(alpha=0.05, beta=0.2), with_scores([30] * 16)

    def trials(drop):
        engines = [with_scores([generator.gauss(30 - drop, 5) for _ in range(16)]) for _ in range(1000)]
        return engines, [gate.judge(engine, reference) for engine in engines]

    engines, verdicts = trials(0)
    for engine, verdict in zip(engines[:100], verdicts, strict=False):
        assert verdict.passed == (
            scipy.stats.ttest_1samp(engine.rouge["rouge1"], 30, alternative="less").pvalue >= 0.05
        )
    assert fmean(not verdict.passed for verdict in verdicts) == pytest.approx(0.05, abs=0.02)
    stated = fmean(float(verdict.detail.split()[4]) for verdict in verdicts)
    assert fmean(verdict.passed for verdict in trials(stated)[1]) == pytest.approx(0.2, abs=0.04)


def test_noise_does_not_buy_a_pass():
    verdict = gates.Paired().judge(with_scores([0, 60, 0, 0]), with_scores([30] * 4))
    assert (verdict.passed, verdict.needed) == (False, "samples enough to catch a drop of 10")


def test_data_as_users_save_it(tmp_path):
    rows = [
        '{"id": 7, "Article": " a\u2028b ", "Highlights": ["first", "second"]}',
        "",
        '{"article": "c", "highlights": "d"}',
    ]
    (tmp_path / "summarize.jsonl").write_bytes(codecs.BOM_UTF8 + "\r\n".join(rows).encode())
    assert dataset.read(tmp_path) == [dataset.Sample("7", "a\u2028b", "first"), dataset.Sample("line 3", "c", "d")]
    with pytest.raises(UserError, match="has 2 of the 20 samples"):
        dataset.read(tmp_path, 20)


@pytest.mark.parametrize(
    "row", ["{", "[]", '{"article": "a"}', '{"article": 1, "highlights": "b"}', '{"article": "a", "highlights": []}']
)
def test_a_bad_row_is_named(tmp_path, row):
    (tmp_path / "data.jsonl").write_text('{"article": "a", "highlights": "b"}\n' + row)
    with pytest.raises(UserError, match=r"data\.jsonl:2: "):
        dataset.read(tmp_path / "data.jsonl")


@pytest.mark.parametrize(
    "text", ['[{"article": "a", "highlights": "b"}]', "[" * 100_000, "1" * 5000], ids=["array", "deep", "digits"]
)
def test_a_file_that_is_not_json_lines_is_told_so(tmp_path, text):
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(UserError, match=r"data\.json:1: .*each line must be an object"):
        dataset.read(tmp_path / "data.json")


def test_a_long_article_keeps_its_start_and_the_cue():
    assert Task(max_article_words=3).prompt_for("a {b}\nc d") == "a {b}\nc TL;DR:"
