"""How the nodes meet, as torchrun's flags say."""

import dataclasses
import re
from typing import TypeVar

from treadle_common.errors import UserError
from treadle_common.schedulers import LOOPBACK, Node
from treadle_launcher.options import MAX_NODES, Options, spell

T = TypeVar("T")

_STATIC_PORT = 29500
_JOIN_KEYS = ("join_timeout", "timeout")
_C10D_KEYS = (
    *_JOIN_KEYS,
    "close_timeout",
    "heartbeat_timeout",
    "is_host",
    "keep_alive_interval",
    "keep_alive_max_attempt",
    "last_call_timeout",
    "read_timeout",
    "store_type",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """The arguments of torch's `RendezvousParameters`, for a job whose nodes are given their ranks as they meet."""

    backend: str
    endpoint: str
    run_id: str
    min_nodes: int
    max_nodes: int
    local_addr: str | None
    config: dict[str, str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Meeting:
    """How the nodes find each other.

    Attributes:
      node: this one's place. With a `rendezvous`, a stand-in: node 0 of the most that may come.
      notes: a sentence for each flag that torchrun too would take and not use.
    """

    node: Node
    run_id: str
    rendezvous: Rendezvous | None
    join_timeout: float
    notes: tuple[str, ...]


def arrange(options: Options) -> Meeting:
    """As under torchrun, a scheduler's variables play no part."""
    import uuid  # Only torchrun's conventions pay for it.

    nnodes = _either("nnodes", options.nnodes, "num_nodes", options.num_nodes and str(options.num_nodes))
    address = _either("master_addr", options.master_addr, "main_address", options.main_address)
    port = _either("master_port", options.master_port, "main_port", options.main_port)
    least, most = _node_range(nnodes or "1")
    backend, endpoint = options.rdzv_backend or "static", (options.rdzv_endpoint or "").strip()
    config = _config(options.rdzv_conf or "")
    join_timeout = next((parse_seconds(key, config[key]) for key in _JOIN_KEYS if key in config), options.join_timeout)
    run_id, rank, rendezvous = options.rdzv_id or "none", options.node_rank or 0, None
    fixed = ("master_addr", "master_port", "main_address", "main_port")

    notes = []
    if options.standalone:
        if least > 1:
            raise UserError(f"--standalone is for one node, not --nnodes {nnodes}; drop one of them")
        notes += _unused(options, (*fixed, "node_rank", "rdzv_endpoint", "rdzv_id"), "with --standalone")
        node, run_id = Node(address=options.local_addr or LOOPBACK, port=0), str(uuid.uuid4())
    elif backend != "static":
        notes += _unused(options, (*fixed, "node_rank"), f"with --rdzv-backend {backend}")
        if least > 1 and endpoint.endswith(":0"):
            raise UserError(f"the other nodes could not know the port of --rdzv-endpoint {endpoint}; name one")
        node = Node(address=options.local_addr or LOOPBACK, port=0)
        if most > 1 and not endpoint.endswith(":0"):
            node = dataclasses.replace(node, count=most)
            rendezvous = Rendezvous(
                backend=backend,
                endpoint=endpoint,
                run_id=run_id,
                min_nodes=least,
                max_nodes=most,
                local_addr=options.local_addr,
                config=config | {"join_timeout": str(int(min(join_timeout, 10**9)))},
            )
    else:
        if endpoint:
            notes += _unused(options, fixed, "with --rdzv-endpoint")
            address, port = _host_and_port(endpoint)
        if least < most:
            notes.append(f"the static rendezvous waits for all {most} nodes; an elastic job needs --rdzv-backend c10d")
        if rank >= most:
            raise UserError(f"--node-rank {rank} is out of range for --nnodes {most}; nodes are numbered from 0")
        if most > 1:
            notes += _unused(options, ("local_addr",), "in a static rendezvous")
            if port == 0:
                raise UserError("port 0 works on one node only: the other nodes could not know the port; name one")
            port = port or _STATIC_PORT
        elif port is None:
            run_id, address = options.rdzv_id or str(uuid.uuid4()), address or options.local_addr
        node = Node(count=most, rank=rank, address=(address or LOOPBACK).strip("[]"), port=port or 0)

    known = {"static": _JOIN_KEYS, "c10d": _C10D_KEYS}.get(backend, tuple(config))
    notes += [f"--rdzv-conf {key} means nothing to the {backend} rendezvous" for key in config if key not in known]
    return Meeting(node=node, run_id=run_id, rendezvous=rendezvous, join_timeout=join_timeout, notes=tuple(notes))


def _either(name: str, value: T | None, fabric_name: str, fabric_value: T | None) -> T | None:
    if value is not None and fabric_value is not None and value != fabric_value:
        raise UserError(f"{spell(name)} {value} and {spell(fabric_name)} {fabric_value} disagree; drop one of them")
    return fabric_value if value is None else value


def _unused(options: Options, names: tuple[str, ...], when: str) -> list[str]:
    return [f"{spell(name)} has no effect {when}" for name in names if getattr(options, name)]


def _node_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text.strip())
    least, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= least <= most <= MAX_NODES:
        raise UserError(f"--nnodes must be a count (2) or MIN:MAX (1:4), from 1 to {MAX_NODES}, not {text!r}")
    return least, most


def _host_and_port(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"--rdzv-endpoint must be HOST:PORT for a static rendezvous, not {endpoint!r}")
    return host, int(port)


def _config(text: str) -> dict[str, str]:
    pairs = [[part.strip() for part in entry.split("=", 1)] for entry in text.split(",") if entry.strip()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise UserError(f"--rdzv-conf must be KEY=VALUE pairs with commas between them, not {text!r}")
    return dict(pairs)


def parse_seconds(name: str, text: str) -> float:
    """A time as torchrun takes it."""
    if not text.isdecimal():
        raise UserError(f"{name} must be a whole number of seconds, not {text!r}")
    return float(text)
