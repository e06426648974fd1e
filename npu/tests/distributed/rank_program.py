"""What every rank runs: each case of a JSON file, through `LLM`. One start serves them all."""

import json
import os
import sys
from pathlib import Path

import psutil
import torch

from npu.tests import tiny
from treadle import LLM, Sampling, UserError
from treadle.runtime.requests import Scoring
from treadle_launcher import Options, launch, make_plan

RELEASED = Path(__file__).parents[1] / "formats"
PROMPT = tiny.tokens(45)
PROMPTS = [tiny.tokens(length, seed=length) for length in (3, 40, 17, 1, 22)]
GREEDY = [Sampling(max_new_tokens=count, ignore_eos=True) for count in (9, 3, 6, 1, 5)]
SEEDED = Sampling(max_new_tokens=8, temperature=0.9, top_k=20, seed=3, ignore_eos=True)
SCORED = Sampling(max_new_tokens=3, logprobs=1, logit_bias={5: 2.0}, ignore_eos=True)


def answers(llm):
    return {
        "logits": llm.logits(PROMPT),
        "greedy": [output.token_ids for output in llm.generate(PROMPTS, GREEDY)],
        "seeded": llm.generate([PROMPTS[2]], SEEDED)[0].token_ids,
        # Rows that need their logits, among rows that do not.
        "scored": [
            (output.token_ids, [each.top[0][0] for each in output.logprobs or ()])
            for output in llm.generate(PROMPTS[:4], [GREEDY[1], SCORED, SCORED, GREEDY[1]])
        ],
    }


def invariance(llm):
    """The same prompt on the first replica, alone, and then among others wherever it falls."""
    if not llm._runtime.executor.ranks.rank:
        others = [Scoring(prompt, torch.empty(len(prompt), tiny.VOCABULARY).numpy()) for prompt in PROMPTS]
        alone, among = torch.empty(2, len(PROMPT), tiny.VOCABULARY)
        list(llm._runtime.loop.run([Scoring(PROMPT, alone.numpy())]))
        list(llm._runtime.loop.run([*others[:3], Scoring(PROMPT, among.numpy()), *others[3:]]))
        llm._runtime.executor.tell("end")
        return alone, among
    return llm._runtime.executor.follow()


def released(llm):
    return llm.logits(json.loads((RELEASED / "expected.json").read_text())["token_ids"])


def calls(llm):
    rank = int(os.environ["RANK"])
    found = {"own": [output.token_ids for output in llm.generate(PROMPTS[:rank], GREEDY[:rank])]}
    try:
        llm.generate([[1], [999 * rank]])
    except UserError as error:
        found["error"] = str(error)
    for closers in ({0}, {1}, {0, 1}):
        stream = llm.stream([PROMPTS[rank]], GREEDY[0])
        found[str(closers)] = len([next(stream)] if rank in closers else list(stream))
        stream.close()
    found["after"] = llm.generate(PROMPTS[:1], GREEDY[0])[0].token_ids
    found["listening"] = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    return found


def run_cases(program, ranks, cases, folder):
    """Starts a module that ends with `main`, and returns each rank's results."""
    (folder / "cases.json").write_text(json.dumps(cases))
    options = Options(accelerator="cpu", devices=str(ranks), module=True, python=sys.executable)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    outcome = launch(make_plan([program.__name__, str(folder)], options, environment=environment))
    assert outcome.exit_code == 0, outcome.report
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def main(functions):
    folder, results = Path(sys.argv[1]), {}
    for name, (function, keywords) in json.loads((folder / "cases.json").read_text()).items():
        print(name, flush=True)
        results[name] = functions[function](LLM(**keywords))
    torch.save(results, folder / f"{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(globals())
