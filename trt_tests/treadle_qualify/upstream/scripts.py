"""The examples' summarize.py and run.py: the first one's command line, and what both print."""

import difflib
import re
from pathlib import Path
from typing import Any

from treadle_common.errors import UserError
from treadle_qualify.upstream.calls import Word


def examples_folder(example_root: Word) -> str:
    """Where run.py and summarize.py are, for a model's folder in `examples` or in `examples/models/<kind>`."""
    nested = Path(example_root).parts[-3:-1] in (("models", "core"), ("models", "contrib"))
    return f"{example_root}/../../.." if nested else f"{example_root}/.."


def generate_summary_cmd(example_root: Word, *args: str, **kwargs: Any) -> list[str]:
    """The arguments for Python. Each keyword becomes a flag with its values, and each positional a bare flag."""
    if 0 < float(threshold := kwargs.get("tensorrt_llm_rouge1_threshold") or 0) < 1:
        raise UserError(f"ROUGE runs from 0 to 100, so a threshold of {threshold} would pass almost anything")
    if kwargs.get("max_ite") in (0, "0"):
        raise UserError("with max_ite=0, summarize.py passes without scoring anything")
    command = [f"{examples_folder(example_root)}/summarize.py", "--test_trt_llm", "--check_accuracy"]
    for name, value in kwargs.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            command += [f"--{name}", *map(str, values)]
    return command + [f"--{name}" for name in args]


def parse_output(text: str) -> list[str]:
    """The answers that run.py printed, without their line breaks."""
    return [answer.replace("\n", "") for answer in printed_answers(text)]


def printed_answers(text: str) -> list[str]:
    # Quotes inside an answer are not escaped, so it ends at the last quote before the next record or line of the log.
    record = r'(?:Input \[Text \d+\]|Output \[Text \d+ Beam \d+\]): "'
    log_line = r"\[(?:TensorRT-LLM\]|[\d/]+-[\d:]+\] \[TRT)"
    pieces = re.split(rf"^(?={record}|{log_line})", text, flags=re.MULTILINE)
    return [match[1] for piece in pieces if (match := re.match(r'Output \[.*?\]: "(.*)"', piece, re.DOTALL))]


def printed_scores(log: str) -> dict[str, float]:
    """The figures of TensorRT-LLM's first beam in summarize.py's log, which may also hold Hugging Face's."""
    result = re.search(r"TensorRT-LLM beam 0 result(.*?)(?:beam \d+ result|\Z)", log, re.DOTALL)
    number = r"\s*:\s*(nan|inf|\d+(?:\.\d*)?(?:e[-+]?\d+)?)"
    found = re.findall(rf"(rouge\w+|perplexity){number}", result[1] if result else "")
    found += re.findall(rf"TensorRT-LLM \((tokens per second){number}", log)
    return {name: float(value) for name, value in found}


def similar(a: str, b: str, threshold: float = 0.8) -> bool:
    return difflib.SequenceMatcher(None, a, b).ratio() >= threshold
