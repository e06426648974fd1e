"""The exact commands for TensorRT-LLM, given to stand-ins that record them. TensorRT-LLM itself is not run."""

import json
import shutil
from pathlib import Path

import pytest

from treadle_common.errors import UserError
from treadle_qualify import convert_weights, generate_summary_cmd, parse_output
from treadle_qualify.upstream import scripts

RECORD = """
import json, os, sys
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps(sys.argv), file=calls)
flags = dict(word[2:].split("=", 1) for word in sys.argv if word.startswith("--") and "=" in word)
"""
WRITE = RECORD + "os.makedirs(flags['output_dir']); open(flags['output_dir'] + '/rank0', 'w')"
RUN = """
import itertools, sys
for index, text in enumerate(itertools.takewhile(lambda word: not word.startswith("--"), sys.argv[2:])):
    print(f'Input [Text {index}]: "{text}"\\nOutput [Text {index} Beam 0]: "{text.partition(". ")[0]}"')
"""
LOG = """\
[TensorRT-LLM] TensorRT-LLM version: 0.11.0
[06/20/2024-10:00:00] [TRT-LLM] [I] TensorRT-LLM (tokens per second: 55.25)
[06/20/2024-10:00:00] [TRT-LLM] [I] TensorRT-LLM beam 0 result
[06/20/2024-10:00:01] [TRT-LLM] [I]   rouge1: 21.5
[06/20/2024-10:00:01] [TRT-LLM] [I]   rouge2 : 6.25
[06/20/2024-10:00:01] [TRT-LLM] [I]   rougeLsum: 1e-05 (3.5)
[06/20/2024-10:00:01] [TRT-LLM] [I]   Per-token perplexity: 7.5
[06/20/2024-10:00:01] [TRT-LLM] [I] Hugging Face (tokens per second: 9.0)
[06/20/2024-10:00:01] [TRT-LLM] [I] HF beam 0 result
[06/20/2024-10:00:01] [TRT-LLM] [I]   rouge1: 30.0
"""
QUESTION = "The answer to life the universe and everything is of course"

# In the manner of upstream's tests: string paths, a shell for the build, and the venv's private environment.
UPSTREAM_STYLE = """
    import os, shlex, pytest
    from treadle_qualify import check_call, convert_weights, generate_summary_cmd, venv_mpi_check_call

    @pytest.mark.skip_less_device(8)
    @pytest.mark.skip_less_device_memory(80000)
    @pytest.mark.parametrize("again", [False, True])
    def test(again, llm_root, llm_venv, cmodel_dir, engine_dir, grok_model_root, grok_code_root, llm_datasets_root,
             llm_rouge_root):
        assert not os.path.exists(cmodel_dir) and not os.path.exists(engine_dir)
        assert open(grok_code_root + "/checkpoint.py").read() == f'dir="{os.path.abspath("ws")}"'
        assert all(os.stat(grok_code_root + name).st_mode & 0o200 for name in ("", "/checkpoint.py"))
        root = llm_root + "/examples/grok"
        weights = convert_weights(llm_venv, root, cmodel_dir, "grok-1", grok_code_root, data_type="bfloat16", tp_size=8,
                                  pp_size=1, workers=8, use_weight_only=True, weights_dir=grok_model_root)
        check_call(shlex.join(["trtllm-build", "--checkpoint_dir=" + weights, "--output_dir=" + engine_dir]),
                   shell=True, env=llm_venv._new_env)
        summary = generate_summary_cmd(root, engine_dir=engine_dir, dataset_dir=llm_datasets_root,
                                       rouge_dir=llm_rouge_root)
        venv_mpi_check_call(llm_venv, ["mpirun", "-n", "8", "--allow-run-as-root"], summary)
"""


@pytest.fixture
def cluster(project):
    project.gpus(*[("NVIDIA H100", 81559, "9.0")] * 8)
    project.program("trtllm-build", WRITE)
    project.program("mpirun", RECORD + "os.execv(sys.argv[4], sys.argv[4:])")
    project.write("R/examples/grok/convert_checkpoint.py", WRITE)
    project.write("R/examples/run.py", RUN)
    project.write("R/examples/summarize.py", f"import os; assert 'INTEGRATION_TEST' not in os.environ; print({LOG!r})")
    project.write("site/tensorrt_llm-1.2.0.dist-info/METADATA", "Name: tensorrt_llm\nVersion: 1.2.0\n")
    project.write("M/grok-github/checkpoint.py", 'dir="/dev/shm"').chmod(0o444)
    for name in ("grok-github/tokenizer.model", "grok-1/ckpt-0/tensor", "datasets/data", "rouge/rouge.py"):
        project.write(f"M/{name}", "")
    places = {"LLM_ROOT": "R", "LLM_MODELS_ROOT": "M", "CALLS": "calls"}
    project.environment |= {name: str(project.folder / place) for name, place in places.items()}
    project.environment["INTEGRATION_TEST"] = "1"
    return project


def calls(project):
    """The recorded commands, with R, M, W, E and C for the checkout, models, workspace, engines and conversion."""
    text = (project.folder / "calls").read_text()
    (project.folder / "calls").unlink()
    commands = [json.loads(line) for line in text.splitlines()]
    names = {str(workspace): "W" for workspace in project.folder.glob("ws/ws-*")}
    for word in (word for command in commands for word in command):
        if word.startswith("--output_dir=") and "/ws/ws-" not in word:
            names[word.partition("=")[2]] = "E" if word.endswith("engines") else "C"
    names |= {
        "mpirun.py": "mpirun",
        "trtllm-build.py": "trtllm-build",
        f"{project.folder}/bin/": "",
        f"{project.folder}/": "",
    }
    for path, name in names.items():
        commands = [[word.replace(path, name) for word in command] for command in commands]
    return commands


def test_a_test_in_upstreams_style(cluster):
    cluster.write("test_grok.py", UPSTREAM_STYLE)
    run = cluster.pytest("--workspace=ws")
    assert list(run.outcomes.values()) == ["passed"] * 2, run.stdout
    assert [" ".join(command) for command in calls(cluster)] == 2 * [
        "R/examples/grok/convert_checkpoint.py --model_dir=W/grok-github --output_dir=W/cmodels/grok-1/bfloat16/8-gpu "
        "--dtype=bfloat16 --tp_size=8 --pp_size=1 --workers=8 --use_weight_only --weights_dir=M/grok-1",
        "trtllm-build --checkpoint_dir=W/cmodels/grok-1/bfloat16/8-gpu --output_dir=W/engines",
        "mpirun -n 8 --allow-run-as-root python3 R/examples/grok/../summarize.py --test_trt_llm --check_accuracy "
        "--engine_dir W/engines --dataset_dir M/datasets --rouge_dir M/rouge",
    ]


# With upstream's imports, fixtures and ways of using them.
UNCHANGED = """
    import defs.ci_profiler, pytest, shlex
    from defs.common import LORA_TARGETS, convert_weights, generate_summary_cmd, quantize_data, test_multi_lora_support
    from defs.common import venv_check_call
    from defs.conftest import get_gpu_device_list, get_sm_version, skip_no_nvls, skip_pre_ada
    from defs.trt_test_alternative import check_call, exists

    if get_sm_version() >= 103:
        pytest.skip("too new", allow_module_level=True)

    @skip_pre_ada
    @pytest.mark.parametrize("llm_qwen_model_root", ["qwen2_7b_instruct", "qwen2_72b_instruct"], indirect=True)
    def test_summary(qwen_example_root, llm_qwen_model_root, llm_venv, cmodel_dir, engine_dir, timeout_manager):
        assert "H100" in get_gpu_device_list()[7] and 0 < timeout_manager.remaining_timeout <= 5400
        defs.ci_profiler.start("convert")
        with timeout_manager.timed_operation("convert"):
            weights = convert_weights(llm_venv, qwen_example_root, cmodel_dir, "qwen", llm_qwen_model_root,
                                      timeout=timeout_manager.remaining_timeout)
        defs.ci_profiler.stop("convert")
        assert exists(weights) and defs.ci_profiler.elapsed_time_in_sec("convert") > 0
        check_call(shlex.join(["trtllm-build", "--checkpoint_dir=" + weights, "--output_dir=" + engine_dir]),
                   shell=True)
        venv_check_call(llm_venv, generate_summary_cmd(qwen_example_root, engine_dir=engine_dir))

    def test_helper(llm_venv): quantize_data(llm_venv)
    def test_constant(): list(LORA_TARGETS)
    def test_fixture(llm_phi_model_root): pass
    @skip_no_nvls
    def test_mark(): pass
"""


def test_an_unchanged_test_runs_and_what_is_not_provided_skips_by_name(cluster):
    cluster.write("R/examples/models/core/qwen/convert_checkpoint.py", WRITE)
    cluster.write("R/examples/summarize.py", RECORD)
    cluster.write("M/Qwen2-7B-Instruct/config.json", "{}")
    cluster.write("examples/test_qwen.py", UNCHANGED)
    cluster.write("examples/test_mine.py", "def test_typo(llm_vnev): pass")
    cluster.write("list.txt", "examples TIMEOUT (90)")
    run = cluster.pytest("examples", "--workspace=ws", "-F", "list.txt", "-W", "error")
    assert run.outcomes.pop("test_typo").startswith("error"), run.stdout
    lacks = "skipped: needs TensorRT-LLM's {}, which treadle_qualify does not provide".format
    assert run.outcomes == {
        "test_summary[qwen2_7b_instruct]": "passed",
        "test_summary[qwen2_72b_instruct]": "skipped: needs qwen2_72b_instruct in $LLM_MODELS_ROOT; "
        f"found no folder {cluster.folder}/M/Qwen2-72B-Instruct",
        "test_helper": lacks("helper defs.common.quantize_data"),
        "test_constant": lacks("helper defs.common.LORA_TARGETS"),
        "test_fixture": lacks("fixture llm_phi_model_root"),
        "test_mark": lacks("mark defs.conftest.skip_no_nvls"),
    }
    assert [" ".join(command) for command in calls(cluster)] == [
        "R/examples/models/core/qwen/convert_checkpoint.py --model_dir=M/Qwen2-7B-Instruct "
        "--output_dir=W/cmodels/qwen/float16/1-gpu --dtype=float16 --tp_size=1 --pp_size=1",
        "trtllm-build --checkpoint_dir=W/cmodels/qwen/float16/1-gpu --output_dir=W/engines",
        "R/examples/models/core/qwen/../../../summarize.py --test_trt_llm --check_accuracy --engine_dir W/engines",
    ]


def test_each_family_has_a_model_fixture_and_a_projects_own_defs_come_first(project):
    models = [
        ("llama_model_root", "llama-3.1-8b", "llama-3.1-model/Meta-Llama-3.1-8B"),
        ("llama_model_root", "llama-v2-7b-hf", "llama-models-v2/llama-v2-7b-hf"),
        ("llm_mistral_model_root", "mistral-7b-v0.3", "Mistral-7B-Instruct-v0.3"),
        ("llm_mixtral_model_root", "Mixtral-8x22B-v0.1", "Mixtral-8x22B-v0.1"),
        ("llm_qwen_model_root", "Qwen3-30B-A3B", "Qwen3/Qwen3-30B-A3B"),
        ("llm_qwen_model_root", "Qwen3.5-4B", "Qwen3.5-4B"),
        ("llm_granite_model_root", "granite-3.0-1b-a400m-instruct", "granite-3.0-1b-a400m-instruct"),
        ("deepseek_v3_model_root", "DeepSeek-V3-Lite-fp8", "DeepSeek-V3-Lite/fp8"),
        ("gemma_model_root", "gemma-3-1b-it", "gemma/gemma-3-1b-it"),
    ]
    source = "import pytest\nfrom defs.common import similar\nfrom defs.conftest import llm_models_root\n"
    for index, (fixture, model, folder) in enumerate(models):
        project.write(f"M/{folder}/config.json", "{}")
        source += f"@pytest.mark.parametrize({fixture!r}, [{model!r}], indirect=True)\n"
        source += f"def test_{index}({fixture}): assert {fixture} == llm_models_root() + similar + {folder!r}\n"
    project.write("defs/__init__.py", "")
    project.write("defs/common.py", "similar = '/'")
    project.write("defs/test_a.py", source)
    run = project.pytest(LLM_MODELS_ROOT="M")
    assert list(run.outcomes.values()) == ["passed"] * len(models), run.stdout


def test_the_grok_suite(cluster):
    shutil.copyfile(Path(__file__).parents[1] / "suites/test_grok.py", cluster.folder / "test_grok.py")
    run = cluster.pytest("--workspace=ws", "-o", "markers=trtllm\nmulti_gpu")
    assert run.outcomes["test_tensorrt_llm"] == "passed", run.stdout
    assert run.outcomes["test_treadle"].startswith("skipped: needs hpcai-tech/grok-1, saved as safetensors; found no")
    convert, build, sample, summarize, answer = calls(cluster)
    assert " ".join(convert) == (
        "R/examples/grok/convert_checkpoint.py --model_dir=W/grok-github --output_dir=C --dtype=bfloat16 --tp_size=8 "
        "--pp_size=1 --workers=8 --use_weight_only --weights_dir=M/grok-1"
    )
    assert " ".join(build) == (
        "trtllm-build --checkpoint_dir=C --output_dir=E --workers=8 --gpt_attention_plugin=bfloat16 "
        "--gemm_plugin=bfloat16 --moe_plugin=bfloat16 --paged_kv_cache=enable --remove_input_padding=enable"
    )
    assert sample.pop(7) == QUESTION
    assert " ".join(sample) == (
        "mpirun -n 8 --allow-run-as-root python3 R/examples/grok/../run.py --input_text --engine_dir=E "
        "--max_output_len=50 --top_p=1 --top_k=8 --temperature=0.3 --random_seed=0 "
        "--vocab_file=W/grok-github/tokenizer.model"
    )
    assert " ".join(summarize) == (
        "mpirun -n 8 --allow-run-as-root python3 R/examples/grok/../summarize.py --test_trt_llm --check_accuracy "
        "--engine_dir E --data_type bfloat16 --vocab_file W/grok-github/tokenizer.model "
        "--tensorrt_llm_rouge1_threshold 15 --eval_task summarize --dataset_dir M/datasets --rouge_dir M/rouge"
    )
    assert sum(word.endswith(". TL;DR:") for word in answer) == 32

    cluster.write("R/examples/summarize.py", "print('checked nothing')")
    run = cluster.pytest("--workspace=ws", "-o", "markers=trtllm\nmulti_gpu", "-m", "trtllm")
    assert "printed no ROUGE-1" in run.outcomes["test_tensorrt_llm"]
    assert calls(cluster)[0][0] == "trtllm-build", "a later session converted the same weights again"


def test_the_command_converts_again_only_after_a_change(cluster):
    def converts(*flags):
        arguments = ["--model=M/grok-github", "--trtllm-example=R/examples/grok", "--workspace=ws", "--samples=12"]
        run = cluster.python("-m", "treadle_qualify.cli", *arguments, *flags)
        assert run.returncode == 0, run.stdout + run.stderr
        return "convert_checkpoint" in calls(cluster)[0][0]

    assert [converts(), converts()] == [True, False]
    cluster.write("site/tensorrt_llm-1.2.0.dist-info/METADATA", "Name: tensorrt_llm\nVersion: 1.2.1\n")
    assert converts()


def test_reading_the_log():
    expected = {"rouge1": 21.5, "rouge2": 6.25, "rougeLsum": 1e-5, "perplexity": 7.5, "tokens per second": 55.25}
    assert scripts.printed_scores(LOG) == expected
    assert scripts.printed_scores(LOG[LOG.index("Hugging") :]) == {}
    printed = (
        '[TensorRT-LLM][INFO] loading\nInput [Text 0]: "Q"\nOutput [Text 0 Beam 0]: " He said "no"\nand left"\n'
        'Input [Text 1]: "R"\nOutput [Text 1 Beam 0]: ""\n[TensorRT-LLM][INFO] "done"\n'
    )
    assert scripts.printed_answers(printed) == [' He said "no"\nand left', ""]
    assert parse_output(printed) == [' He said "no"and left', ""]


@pytest.mark.parametrize(
    ("model", "keywords", "flags"),
    [
        ("phi", {"gpus": 4, "tp_size": 2}, "--model_dir=p --output_dir=c/phi/float16/4-gpu {} --tp_size=2 --pp_size=2"),
        ("phi", {"tp_size": 8}, "--model_dir=p --output_dir=c/phi/float16/8-gpu {} --tp_size=8 --pp_size=1"),
        (
            "mamba",
            {"a": True, "b": False, "c": 0, "timeout": 9},
            "--model_dir=p --output_dir=c/mamba/float16/1-gpu {} --tp_size=1 --a --c=0",
        ),
        (
            "t5",
            {"model_type": "t5"},
            "--model_dir=p --output_dir=c/t5/float16 {} --tp_size=1 --pp_size=1 --model_type=t5",
        ),
        (
            "llama-awq",
            {"use_parallel_embedding": True},
            "--model_dir=p --output_dir=c/llama-awq/float16/1-gpu {} --tp_size=1 --pp_size=1 --use_weight_only "
            "--weight_only_precision=int4_awq --group_size=128 --use_parallel_embedding --embedding_sharding_dim=0",
        ),
    ],
)
def test_convert_weights_without_a_venv(model, keywords, flags):
    command, folder = convert_weights(None, "e", "c", model, "p", **keywords)
    assert command == ["e/convert_checkpoint.py", *flags.format("--dtype=float16").split()]
    assert f"--output_dir={folder}" in command


def test_generate_summary_cmd():
    command = generate_summary_cmd("hardcore/examples/x", "last", a=True, b=False, c=[1, 2], d="e f", g=None)
    assert command[0] == "hardcore/examples/x/../summarize.py"
    assert command[1:] == ["--test_trt_llm", "--check_accuracy", "--a", "--c", "1", "2", "--d", "e f", "--last"]
    assert generate_summary_cmd("examples/models/core/x")[0] == "examples/models/core/x/../../../summarize.py"
    for keywords in ({"max_ite": 0}, {"tensorrt_llm_rouge1_threshold": 0.15}):
        with pytest.raises(UserError):
            generate_summary_cmd("x", **keywords)
