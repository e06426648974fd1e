"""A run's records, as Markdown."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.gpu.jobs import Record
from treadle.backends.cuda.tiles import Case, Tile, Tiles

SMALL, LARGE = "Llama-3.2-1B", "Llama-3.1-8B"
_LEAST_SHARE = 0.002  # Of a step's time, for a kernel to be listed.


class Report:
    def __init__(self) -> None:
        self._records: dict[str, list[Record]] = collections.defaultdict(list)

    def add(self, record: Record) -> None:
        self._records[record["kind"]].append(record)

    @property
    def is_clean(self) -> bool:
        """Whether every job ended by itself, and nothing failed."""
        return not self._failed_tests() and all(each["state"] == "done" for each in self._states())

    def tiles(self) -> Tiles:
        """The fastest of each case."""
        slowest_first = sorted(self._records["tile"], key=lambda each: -each["microseconds"])
        return Tiles({Case(*each["case"]): Tile(*each["tile"]) for each in slowest_first})

    def summary(self) -> str:
        outcomes = collections.Counter({each["name"]: each["outcome"] for each in self._records["test"]}.values())
        lines = [f"{each['name']}, {each['versions']}\n" for each in self._records["card"]]
        if collected := self._records["collected"]:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "none has run"
            lines += [f"Of {collected[0]['count']} tests, {counts}.\n"]
        lines += _table("Aim | Wanted | Measured | Met", self._aims())
        lines += _table("Model | Weights | Work | Engine | Tokens/s | Share of bandwidth", self._rate_rows())
        left = [each for each in self._states() if each["state"] != "done"]
        lines += _table("Job | State | Second", ([each["job"], each["state"], each["at"]] for each in left))
        return "\n".join(lines)

    def whole(self) -> str:
        lines = ["# GPU run\n", self.summary()]
        failures = collections.defaultdict(list)  # Many tests fail for one reason, so one text stands for them.
        for name, text in self._failed_tests().items():
            failures[next((line for line in reversed(text.splitlines()) if line.startswith("E ")), text)].append(name)
        for names in failures.values():
            text = self._failed_tests()[names[0]]
            lines += ["## Failed\n", *(f"- `{name}`" for name in names), f"\n```\n{text}\n```\n"]
        lines += [f"## Error in {each['job']}\n\n```\n{each['text']}```\n" for each in self._records["error"]]
        for each in self._records["profile"]:
            total = sum(kernel["microseconds"] for kernel in each["kernels"])
            lines += [f"## Kernels: {each['model']}, {each['quant']}, {each['work']}\n"]
            lines += [f"A step has {total:,.0f} µs of kernels.\n"]
            lines += _table("Kernel | Grid | Launches | µs in all | µs each", _kernel_rows(each["kernels"], total))
        return "\n".join(lines)

    def _failed_tests(self) -> dict[str, str]:
        return {each["name"]: each["text"] for each in self._records["test"] if each["outcome"] == "failed"}

    def _states(self) -> list[Record]:
        return list({each["job"]: each for each in self._records["state"]}.values())

    def _share(self, rate: Record) -> float | None:
        """Steps a second, times the bytes of weights that a step reads, over the card's bandwidth."""
        kind, size = rate["work"].split()
        if kind != "decode" or "bytes" not in rate or not self._records["card"]:
            return None
        return float(rate["rate"] / int(size) * rate["bytes"] / self._records["card"][0]["bandwidth"])

    def _rate_rows(self) -> Iterator[list[str]]:
        for each in sorted(self._records["rate"], key=lambda each: (each["model"], each["work"], each["quant"])):
            engine, share = each["engine"] + ", not compiled" * (not each.get("compiled", True)), self._share(each)
            weights = each["quant"].replace("none", "bfloat16")
            yield [
                each["model"],
                weights,
                each["work"],
                engine,
                f"{each['rate']:,.1f}",
                f"{share:.0%}" if share else "",
            ]

    def _aims(self) -> Iterator[list[str]]:
        rates = {(each["model"], each["quant"], each["work"], each["engine"]): each for each in self._records["rate"]}
        for (model, quant, work, engine), own in sorted(rates.items()):
            if model not in (SMALL, LARGE) or engine == "transformers":
                continue
            plain, peer = (rates.get((model, "none", work, each)) for each in (engine, "transformers"))
            if (quant, work) == ("none", "decode 1") and (share := self._share(own)):
                aim, wanted, measured = "share of bandwidth", 0.6 if model == SMALL else 0.75, share
            elif (model, quant, work) == (LARGE, "int4", "decode 1") and plain:
                aim, wanted, measured = "int4 over bfloat16", 2.2, own["rate"] / plain["rate"]
            elif quant == "none" and work in ("decode 64", "prefill 2048") and peer:
                aim, wanted = "over transformers", 1.5 if work == "decode 64" else 1.0
                measured = own["rate"] / peer["rate"]
            else:
                continue
            is_met = "yes" if measured >= wanted else "no"
            yield [f"{model}, {work}, {aim}", f"{wanted:.2f}", f"{measured:.2f}", is_met]


def _kernel_rows(kernels: Sequence[Record], total: float) -> Iterator[list[str]]:
    for each in kernels:
        if (time := each["microseconds"]) >= _LEAST_SHARE * total:
            numbers = each["launches"], time, time / each["launches"]
            yield [f"`{each['name'][:70]}`", each["grid"], *(f"{number:,.1f}" for number in numbers)]


def _table(header: str, rows: Iterable[Sequence[object]]) -> list[str]:
    """Nothing, if it has no rows."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return [f"| {header} |", "|---" * (header.count("|") + 1) + "|", *lines, ""] if lines else []
