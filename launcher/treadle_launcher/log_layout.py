"""torchrun's log flags: which streams go to which files, and which to the console."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path

from treadle_common.errors import UserError
from treadle_launcher import hardware
from treadle_launcher.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logs:
    """Where output goes. A set of streams is a mask, in which 1 is stdout and 2 is stderr.

    Attributes:
      folder: this launch's own.
      temporary: whether the folder is removed at the end.
      redirects: by local rank, the streams that go to a file.
      tee: by local rank, those that go to a file and to the console.
      shown: the local ranks that may reach the console.
      prefix: a `string.Template` for the start of a teed line.
      filters: by descriptor, the texts that get a teed line copied to a file that all ranks share.
    """

    folder: Path
    temporary: bool
    redirects: tuple[int, ...]
    tee: tuple[int, ...]
    shown: frozenset[int]
    prefix: str
    filters: Mapping[int, tuple[str, ...]]

    def rank_folder(self, local_rank: int, restarts: int) -> Path:
        return self.folder / f"attempt_{restarts}" / str(local_rank)


def lay_out(options: Options, ranks: int, run_id: str, environment: Mapping[str, str]) -> Logs:
    """The layout is torchrun's, so that whatever collects its logs finds these."""
    import tempfile  # Only torchrun's conventions pay for it.

    redirects, tee = _streams("--redirects", options.redirects, ranks), _streams("--tee", options.tee, ranks)
    filters = {1: _texts(options.duplicate_stdout_filters), 2: _texts(options.duplicate_stderr_filters)}
    for descriptor, stream in ((1, "stdout"), (2, "stderr")):
        if filters[descriptor] and not any(mask & descriptor for mask in tee):
            raise UserError(f"--duplicate-{stream}-filters copies only what is teed; add --tee 3")
    shown = hardware.parse_indices(options.local_ranks_filter) if options.local_ranks_filter else list(range(ranks))
    if shown is None:
        raise UserError(f"--local-ranks-filter must list ranks, as in 0,1, not {options.local_ranks_filter!r}")
    discard = options.log_dir == Path(os.devnull)
    parent = Path(tempfile.gettempdir()) if discard or not options.log_dir else options.log_dir.absolute()
    prefix = environment.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[${role_name}${local_rank}]:"
    return Logs(
        folder=parent / f"{run_id.replace('/', '_')}_{os.urandom(4).hex()}",
        temporary=discard or not (options.log_dir or any(redirects + tee)),
        redirects=redirects,
        tee=tee,
        shown=frozenset(shown),
        prefix="" if options.prefix else prefix,
        filters=filters,
    )


def _streams(flag: str, text: str | None, ranks: int) -> tuple[int, ...]:
    text = (text or "0").replace(" ", "")
    if re.fullmatch("[0-3]", text):
        return (int(text),) * ranks
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise UserError(f"{flag} must be 0, 1 (stdout), 2 (stderr), 3 (both) or RANK:N pairs (0:1,1:3), not {text!r}")
    masks = {int(rank): int(mask) for rank, mask in re.findall(r"(\d+):(\d)", text)}
    return tuple(masks.get(rank, 0) for rank in range(ranks))


def _texts(text: str | None) -> tuple[str, ...]:
    """Commas divide them, and a doubled one stands for itself."""
    return tuple(entry.replace(",,", ",") for entry in re.findall("(?:,,|[^,])+", text or ""))
