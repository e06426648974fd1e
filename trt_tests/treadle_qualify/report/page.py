"""A record as one HTML page, which loads nothing and runs nothing."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2

from treadle_qualify.report.terminal import printable

_WORST_SAMPLES = 8


def render(record: dict[str, Any]) -> str:
    answered = [sample for sample in record["samples"] if sample["engine"]]
    paired = bool(answered and answered[0]["reference"])
    answered.sort(key=lambda sample: sample["engine"]["rouge1"] - (sample["reference"]["rouge1"] if paired else 0))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    plot = base64.b64encode(_plot(answered, paired)).decode() if answered else None
    return printable(template.render(record, worst=answered[:_WORST_SAMPLES], paired=paired, plot=plot))


def _plot(samples: list[dict[str, Any]], paired: bool) -> bytes:
    """Each sample's ROUGE-1 against the control's and the reference's. No text of the model's goes into it."""
    from matplotlib.figure import Figure

    ours = [sample["engine"]["rouge1"] for sample in samples]
    panels = {"On wrong articles": [sample["engine"]["wrong_article_rouge1"] for sample in samples]}
    if paired:
        panels["The reference's"] = [sample["reference"]["rouge1"] for sample in samples]
    top = 1.08 * max(10, *ours, *(score for theirs in panels.values() for score in theirs))
    figure = Figure(figsize=(4.2 * len(panels), 3.8), layout="constrained")
    for position, (label, theirs) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), position, xlim=(0, top), ylim=(0, top), aspect="equal")
        axes.plot([0, top], [0, top], color="#999999", linewidth=1, linestyle="--")
        axes.scatter(theirs, ours, s=20, color="#1f5fa8", alpha=0.65, linewidths=0, clip_on=False)
        axes.set(xlabel=label, ylabel="The engine's ROUGE-1")
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()
