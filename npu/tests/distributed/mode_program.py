"""As rank_program, with prompts that are long enough to be spread over ranks and cut into micro-batches."""

import gc

import torch

from npu.tests import tiny
from npu.tests.distributed import rank_program
from treadle import Sampling
from treadle.backends.operands import Cache, Matrix
from treadle.runtime.requests import Scoring

PROMPT = tiny.tokens(205)
PROMPTS = [tiny.tokens(length, seed=length) for length in (1, 171, 3, 49, 16, 94)]
GREEDY = [Sampling(max_new_tokens=count, ignore_eos=True) for count in (20, 5, 2, 7, 3, 1)]


def answers(llm):
    logits = llm.logits(PROMPT)
    outputs = llm.generate(PROMPTS, GREEDY)
    # Alone, so that other ranks are idle. The second starts from the first one's pages.
    outputs += [llm.generate([PROMPT[:length]], rank_program.SEEDED)[0] for length in (139, 200)]
    outputs += llm.generate([[7]], GREEDY[1])
    return {"logits": logits, "tokens": [output.token_ids for output in outputs]}


def everything(llm):
    return answers(llm) | {"company": company(llm), "steps": steps(llm), "bytes": held_bytes()}


def company(llm):
    """A prompt alone, and then among others, which move its chunks, its replica and its blocks."""
    runtime = llm._runtime
    if runtime.executor.ranks.rank:
        return runtime.executor.follow()
    others = [Scoring(prompt, torch.empty(len(prompt), tiny.VOCABULARY).numpy()) for prompt in PROMPTS]
    alone, among = torch.empty(2, len(PROMPT), tiny.VOCABULARY)
    list(runtime.loop.run([Scoring(PROMPT, alone.numpy())]))
    list(runtime.loop.run([*others[:3], Scoring(PROMPT, among.numpy()), *others[3:]]))
    runtime.executor.tell("end")
    return alone, among


def steps(llm):
    """The positions that this rank runs of one new prompt, as a list for each of its micro-batches."""
    lanes, seen = llm._runtime.executor._programs["model"], []
    lanes[:] = [lambda step, run=run: seen.append(step.positions) or run(step) for run in lanes]
    llm.generate([tiny.tokens(256, seed=1)], Sampling(max_new_tokens=1))
    return seen


def held_bytes():
    """Of all the matrices and caches that are alive in this process."""
    gc.collect()
    matrices, caches = ([each for each in gc.get_objects() if type(each) is kind] for kind in (Matrix, Cache))
    weights = {each.tensors["weight"].data_ptr(): each.tensors["weight"].nbytes for each in matrices}
    return sum(weights.values()), sum(tensor.nbytes for each in caches for tensor in each.tensors)


def drafts(llm):
    """Counted for a request that is alone, since a full step has no room for drafts."""
    llm.generate([tiny.tokens(190, seed=2)], Sampling(max_new_tokens=40, ignore_eos=True))
    return {"drafts": (llm._runtime.engine.drafted, llm._runtime.engine.accepted)} | answers(llm)


def longest(llm):
    return llm.logits(tiny.tokens(llm._runtime.prompts.context - 1))


if __name__ == "__main__":
    rank_program.main(globals())
