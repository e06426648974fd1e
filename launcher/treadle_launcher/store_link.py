"""A node's connection to the job's store: the TCPStore of node 0's link, or that of torch's rendezvous.

It is a process of its own because torch takes seconds to import, and its store blocks in native code where no signal
handler runs. It only mirrors: each line on stdin is this node's state, which it puts in the store, and each line on
stdout is every node's. It ends when stdin does, so also when the launcher is killed.
"""

import datetime
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

_PREFIX = "treadle-run/"
_PARTING_SECONDS = 2.0
_SPARE_SECONDS = 1.5  # A spare node looks at the store once a second, and must find it there to learn of the end.


State = dict[str, Any]


class _Launcher:
    """The launcher's latest state in each round."""

    def __init__(self) -> None:
        first = json.loads(sys.stdin.readline())
        self.states: dict[int, State] = {first["round"]: first}
        self.round: int = first["round"]
        self.connected = self.ended = False
        self.changed = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in sys.stdin:
            if line.endswith("\n"):
                state = json.loads(line)
                self.states[state["round"]] = state
                self.round = state["round"]
                self.changed.set()
        self.ended = True
        self.changed.set()
        if self.connected:
            time.sleep(_PARTING_SECONDS)  # The main thread leaves sooner, unless the store hangs.
        os._exit(0)


def _static(launcher: _Launcher, address: str, port: int, node: int, nodes: int, timeout: float) -> None:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    while node and not _listening(address, port):
        time.sleep(0.1)  # The store's own retries back off to many seconds.
    store = TCPStore(
        address, port, is_master=node == 0, timeout=datetime.timedelta(seconds=timeout), wait_for_workers=False
    )
    if store.add(f"{_PREFIX}claim/{node}", 1) > 1:
        _leave({"mistake": f"the job at {address}:{port} has a node {node} already; check --node-rank and the port"})
    attempt = 0

    def tend(state: State) -> State:
        nonlocal attempt
        if node == 0 and state["attempt"] > attempt:
            # The ranks meet on this store too, and must not find the addresses of the ranks before them.
            attempt = state["attempt"]
            for key in store.list_keys():
                if not key.startswith(_PREFIX):
                    store.delete_key(key)
        return {}

    _mirror(launcher, store, node, nodes, tend)


def _elastic(launcher: _Launcher, config: dict[str, Any], **parameters: Any) -> None:
    # With a shared store, torch names it only in the first round, and a node that comes later waits for the name.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    from torch.distributed import TCPStore  # type: ignore[attr-defined]
    from torch.distributed.elastic.rendezvous import api, registry

    def tend(state: State) -> State:
        if state["over"]:
            handler.shutdown()  # Lets the spare nodes go.
        return {"waiting": handler.num_nodes_waiting()}

    try:
        handler = registry.get_rendezvous_handler(api.RendezvousParameters(**parameters, **config))
    except (TypeError, ValueError) as error:
        _leave({"mistake": f"torch's rendezvous refuses the --rdzv flags: {error}"})
    try:
        while not launcher.ended:
            met = handler.next_rendezvous()
            assert met.bootstrap_store_info
            address, port = met.bootstrap_store_info.master_addr, met.bootstrap_store_info.master_port
            # The ranks get an empty store in each round, which lasts as long as this reference.
            _ranks_store = met.rank or TCPStore(address, port, is_master=True, wait_for_workers=False)
            place = {"node_rank": met.rank, "num_nodes": met.world_size, "main_address": address, "main_port": port}
            _tell({"place": place})
            _mirror(launcher, met.store, met.rank, met.world_size, tend)
            if launcher.states[launcher.round]["over"] and met.world_size == parameters["max_nodes"]:
                time.sleep(_SPARE_SECONDS)
    except api.RendezvousGracefulExitError:
        _leave({"spare": True})
    except api.RendezvousClosedError:
        _leave({"error": f"the job {parameters['run_id']!r} has ended; give a new one another --rdzv-id"})
    except api.RendezvousTimeoutError:
        _leave({"error": f"fewer than {parameters['min_nodes']} nodes came in {config['join_timeout']} s"})


def _mirror(launcher: _Launcher, store: Any, node: int, nodes: int, tend: Callable[[State], State]) -> None:
    """Returns when the launcher has left its present round. `tend` sees each state first, and may add to the news."""
    keys = [f"{_PREFIX}node/{index}" for index in range(nodes)]
    this_round, complete, published, told = launcher.round, False, None, None
    launcher.connected = True
    while True:
        launcher.changed.clear()
        left = launcher.ended or launcher.round != this_round
        state = launcher.states[this_round]
        news = tend(state)
        if left or state is not published:
            store.set(keys[node], json.dumps(state | {"gone": True} if left else state))
            published = state
        if left:
            return
        complete = complete or store.check(keys)
        states = store.multi_get(keys) if complete else [store.get(key) if store.check([key]) else "{}" for key in keys]
        if (states, news) != told:
            _tell(news | {"states": list(map(json.loads, states))})
            told = states, news
        launcher.changed.wait(max(0.05, nodes / 200))  # Every node reads every state, so large jobs ask less often.


def _listening(address: str, port: int) -> bool:
    try:
        with socket.create_connection((address, port), timeout=5) as probe:
            # With nobody listening, the kernel can pick this very port as the source, and connect it to itself.
            return bool(probe.getsockname() != probe.getpeername())
    except OSError:
        return False


def _tell(message: dict[str, Any]) -> None:
    try:
        print(json.dumps(message), flush=True)
    except BrokenPipeError:
        return  # The launcher has left, and the other nodes have still to hear of it.


def _leave(message: dict[str, Any]) -> NoReturn:
    _tell(message)
    os._exit(0)


if __name__ == "__main__":
    # A batch scheduler signals every process of a job, and the ranks may need the store while they save their work.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    settings = json.loads(sys.argv[1])
    try:
        _elastic(_Launcher(), **settings) if isinstance(settings, dict) else _static(_Launcher(), *settings)
    except Exception as error:  # Each rendezvous backend has errors of its own.
        _leave({"error": str(error.__cause__ or error).partition("\n")[0]})
    os._exit(0)
