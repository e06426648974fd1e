"""The engine over a stand-in model whose "logits" are a checksum of the context that its tables lead to."""

import contextlib
import random
import sys

import numpy as np
import pytest

from npu.tests.late import LateDevice
from treadle.backends.step import NO_SLOT, PAGE_SIZE, Draw, Limits, Paged, Recurrent, Result, Step
from treadle.engine.drafting.drafter import Drafter
from treadle.engine.engine import Engine
from treadle.engine.request import Request
from treadle_common.errors import TreadleError


def checksum(token_ids):
    return hash(tuple(token_ids)) % 9973


class Model:
    """Every kind of state holds the whole context, so a block that is stale, shared or missing shows at once."""

    def __init__(self, limits):
        self.limits, self.held, self.steps = limits, {}, []

    def __call__(self, step):
        assert len(step.token_ids) <= self.limits.tokens
        assert len(step.chunks) <= self.limits.sequences
        self.steps.append(step)
        rows = []
        for chunk in step.chunks:
            first, *others = (
                (self.paged if isinstance(state, Paged) else self.recurrent)(state, table, chunk)
                for state, table in zip(self.limits.blocks, chunk.tables, strict=True)
            )
            assert all(other == first for other in others)
            rows += [[checksum(context)] for context in first[len(first) - len(chunk.draws) :]]
        return rows

    def paged(self, state, table, chunk):
        def place(position):
            assert 0 <= table[position // PAGE_SIZE] < self.limits.blocks[state]
            return state, table[position // PAGE_SIZE], position % PAGE_SIZE

        positions = range(chunk.start, chunk.start + len(chunk.token_ids))
        for position, token_id in zip(positions, chunk.token_ids, strict=True):
            self.held[place(position)] = (*(self.held[place(position - 1)] if position else ()), token_id)
        first = max(chunk.start + 1 - state.window, 0) if state.window else 0
        context = self.held[place(positions[-1])]
        assert all(self.held[place(p)] == context[: p + 1] for p in range(first, len(context), 5))
        return [self.held[place(position)] for position in positions]

    def recurrent(self, state, table, chunk):
        assert all(NO_SLOT <= slot < self.limits.blocks[state] for slot in table)
        context, contexts = () if table[0] == NO_SLOT else self.held[state, table[0]], []
        assert len(context) == chunk.start
        for token_id, target in zip(chunk.token_ids, table[1:], strict=True):
            self.held[state, target] = context = (*context, token_id)
            contexts.append(context)
        return contexts


class Continuation(Request):
    def __init__(self, prompt, new_tokens, unused=0, wants_logits=False):
        """It stops with no warning, `unused` tokens short of its limit."""
        super().__init__(prompt, wanted=len(prompt) - 1)
        self.prompt, self.new_tokens, self.answer = list(prompt), new_tokens, []
        self.most_tokens, self.wants_logits = len(prompt) + new_tokens + unused, wants_logits

    def draw(self, position):
        return None if self.wants_logits else Draw(0, 0, 1, 0)

    def receive(self, output):
        self.answer.append(output if isinstance(output, int) else output.item())
        if len(self.answer) < self.new_tokens:
            self.token_ids.append(self.answer[-1])

    def is_right(self):
        return all(token == checksum(self.prompt + self.answer[:i]) for i, token in enumerate(self.answer))


class Scoring(Request):
    """Wants every position's logits, and may fail on them."""

    def __init__(self, prompt, fails):
        super().__init__(prompt, wanted=0)
        self.new_tokens, self.answer, self.fails = 0 if fails else len(prompt), [], fails

    def receive(self, logits):
        if self.fails:
            raise TreadleError("not finite")
        self.answer += logits.tolist()

    def is_right(self):
        return all(token == checksum(self.token_ids[: i + 1]) for i, token in enumerate(self.answer))


class Guesser(Drafter):
    """Right three times in four."""

    def draft(self, batch):
        for request, _, room, _ in batch:
            for _ in range(room):
                right = checksum(request.token_ids + request.drafts)
                request.drafts.append(right + (right % 4 == 0))


def start(*requests, replicas=1, next_n=0, pages=64, blocks=None, late=False, **limits):
    limits = Limits(**{"tokens": 64, "sequences": 8, "context": 128, "blocks": blocks or {Paged(): pages}} | limits)
    model, *_ = models = [Model(limits) for _ in range(replicas)]

    def run(step):
        parts = (Step([chunk for chunk in step.chunks if chunk.replica == index]) for index in range(replicas))
        rows = [row for each, part in zip(models, parts, strict=True) for row in each(part)]
        kept = [row for row, draw in zip(rows, step.draws, strict=True) if not draw]
        return Result(np.array(kept), {place: rows[place][0] for place, draw in enumerate(step.draws) if draw})

    model.device = LateDevice(run) if late else run
    engine = Engine(model.device, limits, replicas, Guesser(next_n) if next_n else None, message_ends={2})
    engine.add(requests)
    return engine, model


def finish(engine):
    for _ in range(20_000):
        if not engine.step():
            return
    pytest.fail("the engine makes no progress")


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("states", [[Paged()], [Paged(20)], [Paged(), Paged(2), Recurrent()], [Recurrent()]], ids=str)
@pytest.mark.parametrize("late", [False, True], ids=["at once", "late"])
def test_any_mix_of_arrivals_and_cancellations(seed, states, late):
    rng = random.Random(seed)
    choices = {
        "tokens": [1, 7, 16, 50],
        "sequences": [1, 3, 9],
        "replicas": [1, 3],
        "next_n": [0, 0, 5] if late else [0, 5],
    }
    chosen = {name: rng.choice(values) for name, values in choices.items()}
    blocks = {state: state.blocks_for(128, chosen["tokens"]) + rng.choice([0, 3, 22]) for state in states}
    engine, _ = start(blocks=blocks, late=late, **chosen)
    stems = [rng.choices(range(3), k=80) for _ in range(2)]
    requests, cancelled, call = [], set(), []
    for left in reversed(range(30)):
        prompt = rng.choice(stems)[: rng.randint(1, 80)] + rng.choices(range(3), k=rng.choice([0, 0, 8]))
        if rng.random() < 0.2:
            requests.append(Scoring(prompt, rng.random() < 0.3))
        else:
            requests.append(Continuation(prompt, rng.randint(1, 40), rng.randint(0, 1), rng.random() < 0.1))
        call.append(requests[-1])
        if left and rng.random() < 0.5:
            continue
        engine.add(call)
        call = []
        for _ in range(rng.randint(0, 12)):
            engine.step()
        if rng.random() < 0.2:
            cancelled.add(victim := rng.choice(requests[-4:]))
            engine.cancel([victim])
    finish(engine)
    assert all(request.is_right() for request in requests)
    assert all(len(request.answer) == request.new_tokens for request in requests if request not in cancelled)
    assert engine.load().free_blocks == engine.load().blocks


def step_with(engine, line, action):
    """Calls `action` before the given line of the engine's own code, as Ctrl-C or the garbage collector might."""
    lines = iter(range(line + 1))

    def trace(frame, event, argument):
        if event == "line" and next(lines, None) == line:
            action()
        return trace if "/treadle/engine/" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            engine.step()
    finally:
        sys.settrace(None)


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [False, True], ids=["cancel", "ctrl-c"])
@pytest.mark.parametrize(("late", "lines"), [(False, 700), (True, 900)], ids=["at once", "late"])
def test_a_step_may_be_struck_at_any_line(interrupt, late, lines):
    for line in range(lines):
        victim, *others = requests = [Continuation([seed] * 16, 4) for seed in range(3)]
        engine, _ = start(*requests, late=late)
        step_with(engine, line, ctrl_c if interrupt else lambda e=engine, v=victim: e.cancel([v]))
        finish(engine)
        assert sum(request.error is not None for request in requests) <= interrupt
        assert all(request.error or (request.is_right() and len(request.answer) == 4) for request in others)
        assert engine.load().free_blocks == engine.load().blocks


def test_a_long_prompt_goes_in_chunks_behind_the_decodes():
    decoding = Continuation([1], 10)
    engine, model = start(decoding, Continuation(range(100), 1), tokens=32)
    for steps in range(1, 5):
        engine.step()
        assert len(decoding.answer) == steps
    assert [len(step.token_ids) for step in model.steps] == [32, 32, 32, 8]


def steps_until_answered(engine, request):
    engine.add([request])
    first = engine.steps
    while not request.answer:
        assert engine.step()
    return engine.steps - first


HOGS = {
    "many answers": lambda: [Continuation([1] * 40, 300) for _ in range(64)],
    "many prompts": lambda: [Continuation([seed] * 300, 9) for seed in range(20)],
    "a long prompt": lambda: [Continuation(range(900), 9)],
}


@pytest.mark.parametrize("hog", HOGS)
@pytest.mark.parametrize(
    "limits", [{}, {"next_n": 8}, {"tokens": 8}, {"blocks": {Paged(): 999, Recurrent(): 20}}, {"pages": 64}], ids=str
)
def test_a_short_call_waits_behind_no_other(hog, limits):
    engine, _ = start(*(hogs := HOGS[hog]()), **{"pages": 999, "context": 1024} | limits)
    for seed in range(3):
        for _ in range(3):
            engine.step()
        assert steps_until_answered(engine, Continuation([7, seed], 1)) <= 2
    assert not all(request.done for request in hogs)


def test_a_next_turn_counts_as_short_and_passes_a_long_prompt_that_waits():
    engine, _ = start(Continuation([1] * 500, 1), pages=999, context=1024)
    finish(engine)
    for seed in (2, 3):
        engine.add([Continuation([seed] * 600, 1)])
        engine.step()
    assert steps_until_answered(engine, Continuation([1] * 510, 1)) == 1


def test_a_stream_of_short_calls_starves_no_long_one():
    longs = [Continuation([seed] * 400, 5) for seed in range(3)]
    engine, _ = start(pages=999, context=1024)
    for request in longs:
        engine.add([request])
    for step in range(3 * 400 // 28 + 20):  # The oldest prompt has half of what eight seats leave of 64 tokens.
        for seed in range(3):
            engine.add([Continuation([step, seed] * 15, 3)])
        engine.step()
    assert all(request.done and request.is_right() for request in longs)


def test_a_long_prompt_that_waits_for_blocks_neither_slows_nor_blocks_the_others():
    def steps_for(*others):
        engine, _ = start(*(many := [Continuation([1], 100) for _ in range(24)]), context=1024, sequences=32)
        for request in others:
            for _ in range(5):
                engine.step()
            engine.add([request])
        for _ in range(2):
            engine.step()
        assert [bool(request.answer) for request in others] == [False, True][: len(others)]
        while not all(request.done for request in (*many, *others)):
            engine.step()
        return engine.steps

    # The prompt takes 16 steps and the whole cache, which first has to empty.
    assert steps_for(Continuation([2] * 1000, 1), Continuation([3], 1)) <= steps_for() + 16 + 2 * 100


def test_short_calls_pass_a_prompt_that_waits_for_blocks_only_while_an_older_one_runs():
    engine, _ = start(Continuation([1] * 500, 60), context=1024)
    engine.add([blocked := Continuation([2] * 1020, 1)])
    shorts = []
    for step in range(120):
        shorts.append(Continuation([step], 3))
        engine.add(shorts[-1:])
        engine.step()
        assert not 10 < step < 60 or shorts[-1].answer
    assert blocked.done


def test_calls_that_come_together_compute_their_common_start_once():
    engine, model = start(pages=999, context=1024)
    for seed in range(4):
        engine.add([Continuation([*range(512), seed], 1)])
    finish(engine)
    assert sum(len(step.token_ids) for step in model.steps) == 512 + 4


def test_a_finished_requests_pages_serve_the_next():
    engine, model = start(Continuation(range(40), 1))
    finish(engine)
    engine.add([Continuation([*range(35), 0], 1)])
    finish(engine)
    assert model.steps[-1].positions == [32, 33, 34, 35]


def test_the_youngest_is_preempted_and_resumes():
    old, young = Continuation([1] * 30, 90), Continuation([2] * 30, 90)
    engine, _ = start(old, young, pages=8)
    while not old.done:
        engine.step()
    assert engine.load().preemptions == 1
    finish(engine)
    assert (len(young.answer), young.is_right()) == (90, True)


def test_memory_is_touched_only_as_the_cache_fills():
    engine, model = start(*(Continuation([seed], 10) for seed in range(20)), sequences=2)
    finish(engine)
    assert {page for step in model.steps for page in step.table(0)[1]} == {0, 1}


def test_the_next_step_is_launched_before_a_late_one_is_read_and_none_after_the_last():
    engine, model = start(request := Continuation(range(40), 4), tokens=32, late=True)
    finish(engine)
    assert request.is_right()
    assert [step.token_ids for step in model.device.launched[2:]] == [[~0]] * 3
    assert model.device.depths == [2, 2, 2, 2, 1]


def test_a_seat_that_the_running_step_frees_is_filled_in_the_next():
    engine, model = start(*(Continuation([seed], 2) for seed in range(3)), sequences=1, late=True)
    finish(engine)
    assert [step.token_ids for step in model.device.launched] == [[0], [~0], [1], [~0], [2], [~0]]


def test_a_step_whose_requests_have_all_stopped_is_never_awaited():
    engine, model = start(Continuation([1], 2, unused=9), late=True)
    finish(engine)
    assert (len(model.device.launched), engine.steps, engine.has_work) == (3, 2, False)


def test_a_request_that_wants_logits_holds_back_the_next_step_only_while_it_runs():
    engine, model = start(Continuation([1], 5), Continuation([2], 2, wants_logits=True), late=True)
    finish(engine)
    assert model.device.depths == [1, 1, 2, 2, 1]


@pytest.mark.parametrize("length", range(28, 36))
@pytest.mark.parametrize("state", [Paged(), Paged(20), Recurrent()], ids=str)
def test_the_token_after_a_stop_spoils_nothing_that_the_next_turn_reuses(state, length):
    cached = []
    for late in (False, True):
        engine, _ = start(first := Continuation([1] * 9, length - 9, unused=9), blocks={state: 20}, late=late)
        finish(engine)
        engine.add([second := Continuation([*first.token_ids, 5, 6], 20)])
        finish(engine)
        assert second.is_right()
        cached.append(second.cached_tokens)
    assert cached == [(length - 1) // PAGE_SIZE * PAGE_SIZE] * 2
