"""`treadle generate` with a recipe: starting ranks, joining them, and ending them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from npu.tests import tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import generate
from treadle.cli.loading import load
from treadle.config.options import Options
from treadle.runtime.settings import resolve

MPIRUN = os.path.abspath(os.environ["MPIRUN"]) if "MPIRUN" in os.environ else shutil.which("mpirun")
PROMPTS = ["one", "two\nlines", "three"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("a job")
    tiny.write_model(root / "model", "mixtral", num_local_experts=4, max_position_embeddings=100_000)
    (root / "prompts.jsonl").write_text("\n".join(map(json.dumps, [*PROMPTS[:2], {"prompt": PROMPTS[2]}])))
    recipe = {
        "model_config": {"model_path": str(root / "model"), "dtype": "float32"},
        "parallel_config": {"world_size": 2, "lmhead_tp_size": 2},
        "scheduler_config": {"max_new_tokens": 6},
    }
    (root / "recipe.yaml").write_text(json.dumps(recipe))
    return root


@pytest.fixture(scope="module")
def expected(folder):
    llm = LLM(folder / "model", quant="none", dtype="float32", threads=1)
    return [output.token_ids for output in llm.generate(PROMPTS, Sampling(max_new_tokens=6))]


def start(folder, *flags, before=(sys.executable,), **variables):
    command = [*before, "-m", "treadle.cli.main", "generate", "--recipe", "recipe.yaml", "--quant", "none", *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | variables
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)


def answers(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return [json.loads(line)["token_ids"] for line in out.splitlines()], err


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


JSON = ("--prompt-jsonl", "prompts.jsonl", "--json")


def test_it_starts_its_own_ranks_and_only_the_first_prints(folder, expected):
    profile = ("--set", "model_config.enable_profiler=true", "--set", "model_config.output_path=traces")
    tokens, err = answers(start(folder, *JSON, *profile, "--set", "model_config.custom_params.enable_offload=true"))
    assert tokens == expected
    assert all(line.startswith("treadle: ") for line in err.splitlines()), err
    assert [err.count(words) for words in ("on each of 2 ranks", "enable_offload", "first token", "p99")] == [1] * 4
    for rank in range(2):
        events = json.loads((folder / f"traces/trace.rank{rank}.json").read_text())["traceEvents"]
        steps, trades = ([event for event in events if event["name"] == name] for name in ("model", "all_to_all"))
        assert len(steps) == 6
        assert steps[0]["ts"] <= trades[0]["ts"] <= steps[0]["ts"] + steps[0]["dur"]


def test_under_torchrun(folder, expected):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    assert answers(start(folder, *JSON, before=torchrun))[0] == expected


@pytest.mark.skipif(not MPIRUN, reason="needs Open MPI's mpirun")
def test_under_mpirun(folder, expected):
    mpirun = (MPIRUN, "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable)
    assert answers(start(folder, *JSON, before=mpirun, MASTER_PORT=free_port()))[0] == expected


def test_with_the_variables_of_srun(folder, expected):
    job = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": "1", "MASTER_PORT": free_port()}
    tasks = [start(folder, *JSON, **job, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    assert answers(tasks[0])[0] == expected
    assert answers(tasks[1]) == ([], "")


def test_a_mistake_in_the_first_ranks_input_ends_the_others(folder):
    job = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": "1", "MASTER_PORT": free_port()}
    tasks = [start(folder, "--prompt-file=missing", **job, SLURM_PROCID=rank) for rank in "01"]
    assert [(task.communicate(timeout=300)[0], task.returncode) for task in tasks] == [("", 2), ("", 0)]


def test_a_pipe_that_the_ranks_cannot_read_is_named(folder):
    assert "cannot read /dev/fd/63, a pipe" in start(folder, "--prompt-file", "/dev/fd/63").communicate()[1]


def test_only_generate_cuts_prompts(folder, caplog):
    flags = Options(model=str(folder / "model"), set=("data_config.input_truncated_len=6",))
    runtime = load(resolve(flags, uses=()))
    assert runtime.requests("abcdefgh", None)[0].prompt_tokens == 8
    assert "not acted on here: input_truncated_len" in caplog.text
    assert runtime.prompts.cut(list(range(9)), 5, keep_end=True) == [0, 1, 2, 7, 8]
    assert LLM(flags.model, set=flags.set).generate("a" * 10**7, Sampling(max_new_tokens=1))[0].prompt_tokens == 6


def test_a_killed_rank_ends_the_job_and_is_named(folder):
    job = start(folder, "--prompt", "a", "--ignore-eos", "--max-new-tokens", "90000")
    assert job.stdout.read(1)
    everyone = psutil.Process(job.pid).children(recursive=True)
    next(each for each in everyone if each.environ().get("RANK") == "1").send_signal(signal.SIGKILL)
    _, err = job.communicate(timeout=60)
    assert job.returncode == 128 + signal.SIGKILL
    assert "rank 1" in err
    assert "Traceback" not in err
    assert not psutil.wait_procs(everyone, timeout=30)[1]


def test_a_mistake_is_reported_once(folder):
    job = start(folder, "--prompt", "a", "--set", "parallel_config.world_size=2", "--max-context", "1000000")
    out, err = job.communicate()
    assert (job.returncode, out, len(err.splitlines())) == (2, "", 1), err


def test_flags_win_over_set_and_set_over_the_recipe(folder, capsys):
    def count(*flags):
        alone = ("--set", "parallel_config.world_size=1", "--set", "parallel_config.lmhead_tp_size=1")
        generate.run(["--recipe", str(folder / "recipe.yaml"), *alone, "--prompt", "abcdef", "--json", *flags])
        output = json.loads(capsys.readouterr().out)
        return output["prompt_tokens"], len(output["token_ids"])

    shorter = ("--set", "scheduler_config.max_new_tokens=3")
    assert [count(), count(*shorter), count("--max-new-tokens", "4", *shorter)] == [(6, 6), (6, 3), (6, 4)]
    assert count("--set", "data_config.input_truncated_len=2")[0] == 2
    assert resolve(Options(recipe=folder / "recipe.yaml", dtype="float16")).dtype == "float16"


@pytest.mark.parametrize("line", ["plain words", "[1]", '{"text": "a"}'])
def test_a_bad_line_of_a_jsonl_file_is_named(folder, tmp_path, line):
    (tmp_path / "p.JSONL").write_text(f'"fine"\n\n{line}\n')
    with pytest.raises(UserError, match=r"p\.JSONL, line 3"):
        generate.run(["--model", str(folder / "model"), "--prompt-jsonl", str(tmp_path / "p.JSONL")])


def test_random_weights_need_only_a_config(folder, tmp_path):
    shutil.copy(folder / "model/config.json", tmp_path)
    llm = LLM(tmp_path, set=["model_config.with_ckpt=false"], threads=1)
    assert len(set(llm.generate([[1, 2]], Sampling(max_new_tokens=9, ignore_eos=True))[0].token_ids)) > 1
    with pytest.raises(UserError, match="tokenizer"):
        llm.generate("text")
