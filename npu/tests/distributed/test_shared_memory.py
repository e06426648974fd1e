"""Exchanges through shared memory, against plain torch. Threads stand in for ranks: native calls release the GIL."""

import concurrent.futures
import functools
import operator
import os
import queue
import socket
import threading

import pytest
import torch

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.interface import Setup
from treadle.backends.operands import RowsSpec
from treadle.backends.step import Chunk, Limits, Step
from treadle.distributed.shared_memory import SharedMemoryGroup, share_memory
from treadle.distributed.watch import Watch
from treadle_common.errors import TreadleError

MOST_ROWS = 700


def together(function, ranks):
    with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(function, ranks))


@pytest.fixture
def join():
    watches = []

    def groups(size, spins=False, patience=600):
        pairs = {rank: socket.socketpair() for rank in range(1, size)}
        addresses, barrier = [None] * size, threading.Barrier(size)
        watches.extend(Watch() for _ in range(size))

        def member(rank):
            def all_gather(address):
                addresses[rank] = address
                barrier.wait()
                return addresses

            ends = {0: pairs[rank][1]} if rank else {other: pair[0] for other, pair in pairs.items()}
            watches[rank].start([f"host{each}" for each in range(size)], ends, 600)
            memory = share_memory(range(size), rank, all_gather)
            return SharedMemoryGroup(range(size), rank, memory, lambda: None, watches[rank], spins, patience)

        return together(member, range(size))

    groups.watches = watches
    yield groups
    for watch in watches:
        watch.close()


def spread(*shape, seed):
    """Of such different sizes that the order of additions shows."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * 10 ** (4 * torch.rand(shape, generator=generator))


def recorded(operation, tensors, threads=1, exe_mode="replay"):
    """From a count, to the operation's result on that many rows of the tensors."""
    backend = CpuBackend(Setup(Limits(MOST_ROWS, 1, MOST_ROWS, {}), threads=threads, exe_mode=exe_mode))

    def forward(batch):
        specs = [RowsSpec(MOST_ROWS, each.shape[1]) for each in tensors]
        inputs = backend.apply(lambda: [each[: len(batch.step.draws)] for each in tensors], [], specs)
        return operation(backend, *inputs)

    run = backend.prepare(forward)
    return lambda rows: torch.tensor(run(Step([Chunk([0] * max(rows, 1), 0, [], [None] * rows)])).logits)


@pytest.mark.parametrize(("size", "threads", "exe_mode"), [(2, 1, "replay"), (3, 3, "replay"), (5, 1, "eager")])
def test_rows_are_added_in_rank_order_and_joined(join, size, threads, exe_mode):
    groups, counts = join(size, spins=size == 2), (1, 0, MOST_ROWS, 5, 68)  # The largest goes twice round a ring.
    parts, residual = [spread(MOST_ROWS, 963, seed=rank) for rank in range(size)], spread(MOST_ROWS, 963, seed=9)
    widths = [963, 1, 400, 17, 962][:size]
    columns = [part[:, :width] for part, width in zip(parts, widths, strict=True)]

    def member(group):
        own, how = parts[group.index], {"threads": threads, "exe_mode": exe_mode}
        steps = [
            recorded(lambda backend, x: group.sum_rows(backend, x, None), [own], **how),
            recorded(group.sum_rows, [own, residual], **how),
            recorded(lambda backend, x: group.join_columns(backend, x, widths), [columns[group.index]], **how),
        ]
        return [[step(rows) for rows in counts] for step in steps]

    total = functools.reduce(operator.add, parts)
    assert size == 2 or not torch.equal(total, functools.reduce(operator.add, parts[::-1]))
    for found in together(member, groups):
        for results, expected in zip(found, (total, total + residual, torch.cat(columns, 1)), strict=True):
            assert all(torch.equal(each, expected[:rows]) for each, rows in zip(results, counts, strict=True))


def test_tensors_of_any_size_arrive(join):
    sizes = [[3, 0, 1_500_001], [1 << 17, 5, 0], [700_000, (1 << 17) + 1, 0]]  # By sender, and then by receiver.
    sent = [[spread(size, 2, seed=size)[:, 0].half() for size in row] for row in sizes]

    def member(group):
        parts = group.all_to_all(sent[group.index], [row[group.index] for row in sizes])
        shared, passed = sent[0][2] * (group.index == 1), torch.empty_like(sent[2][0])
        group.broadcast(shared, 1)
        if group.index:
            group.send(sent[2][0], 1) if group.index == 2 else group.receive(passed, 2)
        return parts, shared, passed

    results = together(member, join(3))
    for index, (parts, shared, _) in enumerate(results):
        assert all(torch.equal(part, row[index]) for part, row in zip(parts, sent, strict=True))
        assert torch.equal(shared, sent[0][2])
    assert torch.equal(results[1][2], sent[2][0])


def test_the_memory_is_in_no_file_system(join):
    before = os.listdir("/dev/shm")
    groups = join(2)
    with open("/proc/self/maps") as maps:
        assert sum("/memfd:treadle (deleted)" in line for line in maps) >= len(groups)
    assert os.listdir("/dev/shm") == before


def test_a_rank_that_ends_fails_the_step_that_awaits_it(join):
    _, second, _ = join(3)
    step = recorded(lambda backend, x: second.sum_rows(backend, x, None), [torch.ones(MOST_ROWS, 963)], threads=2)
    join.watches[2].close()
    with pytest.raises(TreadleError, match=r"^lost contact with rank 2 on host2: it has ended$"):
        step(MOST_ROWS)


def test_what_a_rank_sent_before_it_ended_still_arrives(join):
    (first, second), news, found = join(2), queue.Queue(), torch.zeros(3)
    first.send(torch.ones(3), 1)
    join.watches[1].listen(lambda: news.put(None))
    join.watches[0].close()
    news.get()
    second.receive(found, 0)
    assert found.tolist() == [1, 1, 1]
    with pytest.raises(TreadleError, match="rank 0 on host0: it has ended"):
        second.receive(found, 0)


def test_a_rank_that_lives_and_never_comes(join):
    with pytest.raises(TreadleError, match=r"rank 1 on host1: it has kept a step waiting for 0\.1 s"):
        join(2, patience=0.1)[0].all_reduce(torch.ones(1))


def test_ranks_that_are_out_of_step(join):
    first, second = join(2)
    first.send(torch.ones(3), 1)
    with pytest.raises(TreadleError, match="rank 0 on host0: it is at another point"):
        second.receive(torch.ones(4), 0)


def test_silence_is_passed_on_to_every_rank():
    (to_second, second), (to_third, silent), news = socket.socketpair(), socket.socketpair(), queue.Queue()
    first, follower = Watch(), Watch()
    follower.listen(lambda: news.put(None))
    follower.start("abc", {0: second}, 600)
    first.start("abc", {1: to_second, 2: to_third}, 1)
    with silent:
        news.get()
    for watch in (first, follower):
        assert (watch.is_lost(1), str(watch.error())) == (True, "lost contact with rank 2 on c: no heartbeat for 1 s")
