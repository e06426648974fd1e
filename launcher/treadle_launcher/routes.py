"""Where each of a rank's two streams goes, by the launcher's conventions or by torchrun's."""

import dataclasses
import os
import socket
import string
from pathlib import Path

from treadle_launcher import console
from treadle_launcher.plan import LaunchPlan, Rank


@dataclasses.dataclass(frozen=True, kw_only=True)
class Route:
    """The way of one stream.

    Attributes:
      shown: whether it reaches the console.
      prefix: what each of its lines starts with there.
      log: the file that gets its exact bytes.
      filtered_log: the file that gets those of its lines which hold one of `filters`.
    """

    shown: bool
    prefix: bytes
    log: Path | None
    filtered_log: Path | None = None
    filters: tuple[bytes, ...] = ()


def route(plan: LaunchPlan, rank: Rank, descriptor: int, restarts: int) -> Route:
    """For a rank's stdout (1) or stderr (2)."""
    stream, prefix = "stdout" if descriptor == 1 else "stderr", ""
    if plan.prefix == "all" or (plan.prefix == "others" and rank.rank):
        prefix = f"[rank {rank.rank} {socket.gethostname()}] " if plan.num_nodes > 1 else f"[rank {rank.rank}] "
    shown = plan.rank_filter is None or rank.rank in plan.rank_filter
    if not (logs := plan.torchrun_logs):
        log = plan.log_dir and plan.log_dir / f"rank{rank.rank}.{stream}.log"
        return Route(shown=shown, prefix=prefix.encode(), log=log)

    local = plan.local_rank(rank)
    folder = logs.rank_folder(local, restarts)
    teed, redirected = logs.tee[local] & descriptor, logs.redirects[local] & descriptor
    shown = shown and local in logs.shown and bool(teed or not redirected)
    if teed and not prefix:
        names = {"role_name": rank.variables["ROLE_NAME"], "rank": rank.rank, "local_rank": local}
        prefix = string.Template(logs.prefix).safe_substitute(names)
    filters = logs.filters[descriptor] if teed and shown else ()
    return Route(
        shown=shown,
        prefix=os.fsencode(prefix),
        log=folder / f"{stream}.log" if teed or redirected else None,
        filtered_log=folder.parent / f"filtered_{stream}.log" if filters else None,
        filters=tuple(map(os.fsencode, filters)),
    )


class LineFilter:
    """Picks the lines of a stream that belong in its route's filtered log."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._held = b""

    def __call__(self, data: bytes) -> bytes:
        """Returns those that `data` completes. No data means the end of the stream."""
        *lines, self._held = (self._held + data).split(b"\n")
        if not data or len(self._held) > console.MAX_LINE_BYTES:
            lines, self._held = [*lines, self._held], b""
        wanted = (line for line in lines if any(text in line for text in self._route.filters))
        return b"".join(self._route.prefix + line + b"\n" for line in wanted)
