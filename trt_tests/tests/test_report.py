"""The three reports, of engines that pass, fail, crash and say hostile things."""

import json
import math
from dataclasses import dataclass, field
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from treadle_common.errors import TreadleError, UserError
from treadle_qualify import Measurement, Task, gates

HOSTILE = '</div><script>alert(1)</script><img src=x onerror="y"> {{ 7*7 }} ]]> &amp;'
UNPRINTABLE = "\0\x1b[2J\ud800"


@dataclass
class Engine:
    """Answers with each article's first sentence, unless it is told what to do."""

    fields: dict = field(default_factory=dict)
    error: BaseException | None = None

    def run(self, job):
        with job.stage("summarize"):
            if self.error:
                raise self.error
            leads = [article.partition(". ")[0] for article in job.articles]
        return Measurement(**{"summaries": leads, "sampled": "forty-two"} | self.fields)


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def reports(folder):
    data = json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)
    return data, ElementTree.parse(folder / "report.xml").find("testsuite"), Page(folder)


def test_a_run_that_passes(qualify):
    result = qualify(Engine(), [gates.Rouge(), gates.Paired()], reference=Engine())
    data, suite, page = reports(result.output)
    assert (data["version"], data["passed"], len(data["samples"])) == (1, True, 32)
    assert data["gates"][1]["value"] == data["engine"]["rouge1"] > data["engine"]["rouge2"]
    names = ["summarize", "reference summarize", "sampling run", "ROUGE-1", "paired ROUGE-1"]
    assert [case.get("name") for case in suite] == names
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["5", "0", "0"]
    assert all(name in page.text for name in names)
    assert [value[:19] for name, value in page.attributes if name in ("src", "href")] == ["data:image/svg+xml;"]


def test_model_output_stays_text_and_the_worst_comes_first(qualify):
    answers = [HOSTILE + UNPRINTABLE, "Honey bees can learn", "The library"]
    engine = Engine({"summaries": answers, "sampled": HOSTILE, "kl_divergence": math.nan})
    result = qualify(engine, [gates.KLDivergence()], reference=Engine(), task=Task(samples=3), check=False)
    data, suite, page = reports(result.output)
    assert data["samples"][0]["engine"]["text"] == HOSTILE + UNPRINTABLE
    assert (data["passed"], data["engine"]["kl_divergence"], suite.get("failures")) == (False, None, "1")
    assert "script" not in page.tags
    assert "onerror" not in dict(page.attributes)
    worst = page.text.partition("The worst samples")[2]
    assert worst.index(HOSTILE + r"\x00\x1b[2J\ud800") < worst.index("Honey bees can learn")


def test_a_failed_stage_is_reported(qualify):
    result = qualify(Engine(error=TreadleError(HOSTILE + UNPRINTABLE)), [gates.Rouge()], check=False)
    data, suite, page = reports(result.output)
    assert (data["passed"], suite.get("errors")) == (False, "1")
    assert HOSTILE in suite.find("*/error").text
    assert HOSTILE in page.text
    assert "script" not in page.tags


@pytest.mark.parametrize("summaries", [["a"], ["a", None]])
def test_missing_answers_fail(qualify, summaries):
    result = qualify(Engine({"summaries": summaries}), [gates.Rouge()], task=Task(samples=2), check=False)
    assert "gave 1 texts for 2 prompts" in reports(result.output)[1].find("*/error").text


def test_a_run_that_could_not_fail_is_refused_before_it_starts(qualify):
    for checks in ([], [gates.Paired()]):
        with pytest.raises(UserError):
            qualify(Engine(error=AssertionError()), checks)
