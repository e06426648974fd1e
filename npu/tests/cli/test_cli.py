import dataclasses
import inspect
import io
import json
import math
import os
import signal
import subprocess
import sys

import pytest
import torch

from npu.tests import real_model, tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import bench, chat, evaluate, generate
from treadle.config.options import Options

SHORT = Sampling(max_new_tokens=9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


def start(*argv, program=("-m", "treadle.cli.main")):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, *program, *map(str, argv)], env=environment, **pipes)


def treadle(*argv, stdin="", **options):
    process = start(*argv, **options)
    out, err = process.communicate(stdin.encode())
    return process.returncode, out.decode(), err.decode()


def test_the_readmes_command():
    question = "What is the capital of France?"
    code, out, err = treadle("generate", "--model", real_model.folder(), "--chat", "--prompt", question)
    assert (code, out) == (0, "The capital of France is Paris.\n")
    assert " kernels" in err
    assert "int8 weights" in err


PEAK_MEMORY = """
import sys, torch
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
from treadle import LLM, Sampling
LLM(sys.argv[1]).generate([list(range(100, 612))], Sampling(max_new_tokens=4))
print(peak() - before, "transformers" in sys.modules)
"""


def test_peak_memory():
    _, out, _ = treadle(real_model.folder(), program=("-c", PEAK_MEMORY))
    growth, imported_transformers = out.split()
    assert int(growth) < 1.25 * 135e6 + 12e6 + 200e6
    assert imported_transformers == "False"


def test_json_lines_come_in_the_prompts_order(folder, tmp_path, capsys):
    (tmp_path / "prompts").write_bytes("\ufeffsecond é\r\n\r\n  \r\nthird".encode())
    flags = [f"--model={folder}", "--prompt", "first " * 30, "--prompt_file", str(tmp_path / "prompts")]
    generate.run([*flags, "--max-new-tokens=9", "--json"])
    expected = LLM(folder).generate(["first " * 30, "second é", "third"], SHORT)
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == list(
        map(dataclasses.asdict, expected)
    )
    generate.run([*flags, "--max-new-tokens=9"])
    assert capsys.readouterr().out == "".join(output.text + "\n" for output in expected)


def test_the_sampling_flags_are_samplings_fields(folder, capsys):
    flags = ["--min-p=0.1", "--temperature=1", "--seed=3", "--repetition-penalty=1.5", '--logit-bias={"70": 2}']
    flags += ["--regex=[a-z]{5}", "--stop-token-ids=9", "--stop-token-ids=10", "--logprobs=2", "--presence-penalty=1"]
    generate.run([f"--model={folder}", "--prompt=a", "--json", *flags])
    fields = {"min_p": 0.1, "temperature": 1, "seed": 3, "repetition_penalty": 1.5, "logit_bias": {70: 2}}
    fields |= {"regex": "[a-z]{5}", "stop_token_ids": [9, 10], "logprobs": 2, "presence_penalty": 1}
    (expected,) = LLM(folder).generate("a", Sampling(**fields))
    assert capsys.readouterr().out == json.dumps(dataclasses.asdict(expected)) + "\n"
    generate.run([f"--model={folder}", "--prompt=a", '--json-schema={"enum": [[1, 2]]}'])
    assert capsys.readouterr().out == "[1, 2]\n"


def test_chat_remembers_until_cleared(folder):
    llm, hello = LLM(folder), {"role": "user", "content": "hello"}
    first = llm.generate([llm.chat_prompt([hello])], SHORT)[0].text
    second = llm.generate([llm.chat_prompt([hello, {"role": "assistant", "content": first}, hello])], SHORT)[0].text
    stdin = "\ufeffhello\r\n\nhello\n/clear\nhello\n/exit\nhello\n"
    code, out, _ = treadle("chat", "--model", folder, "--max-new-tokens=9", stdin=stdin)
    assert (code, out) == (0, f"{first}\n{second}\n{first}\n")


def test_eval(folder, tmp_path, capsys):
    text = "The quick brown fox jumps over the lazy dog, twice."
    (tmp_path / "text").write_text(text)
    flags = [f"--model={folder}", f"--text-file={tmp_path}/text", "--window=20", "--windows=2", "--json"]
    evaluate.run(flags)
    report = json.loads(capsys.readouterr().out)
    ours, exact = LLM(folder), LLM(folder, quant="none", dtype="float32", backend="reference")
    windows = torch.tensor(ours.encode(text)[:40]).view(2, 20)
    p, q = (torch.cat([llm.logits(window.tolist())[10:19] for window in windows]) for llm in (exact, ours))
    categorical = torch.distributions.Categorical
    divergence = torch.distributions.kl_divergence(categorical(logits=p.double()), categorical(logits=q.double()))
    assert report["tokens"] == 18
    assert report["kl_divergence"] == pytest.approx(divergence.mean().item(), rel=0.01)
    assert math.log(report["perplexity"]) == pytest.approx(
        torch.nn.functional.cross_entropy(q, windows[:, 11:].flatten())
    )
    assert report["top1_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean())
    with pytest.raises(UserError, match="less than a window of 512"):
        evaluate.run(flags[:2])


def test_bench_takes_the_peers_best_setting(folder, tmp_path, capsys):
    peer = tmp_path / "bin/llama-bench"
    peer.parent.mkdir()
    peer.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\necho \'[{{"avg_ts": 50}}, {{"avg_ts": 40}}]\'\n')
    peer.chmod(0o755)
    flags = [f"--model={folder}", f"--peer={tmp_path}", "--threads=1", "--rounds=2", "--prompt-tokens=9", "--json"]
    with pytest.raises(UserError, match="--peer-model"):
        bench.run(flags)
    (tmp_path / f"{folder.name}-Q8_0.gguf").touch()
    bench.run(flags)
    report = json.loads(capsys.readouterr().out)
    assert report["prefill"]["ratio"] == report["prefill"]["treadle"] / 50
    calls = (tmp_path / "calls").read_text()
    assert (calls.count("-t 1 -p 9 -n 0 "), calls.count("-t 1 -p 0 -n 128 ")) == (2, 2)


def test_bench_says_what_openvino_needs(folder, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="--openvino needs a GGUF file"):
        bench.run([f"--model={folder}", "--openvino"])
    monkeypatch.setitem(sys.modules, "openvino_genai", None)
    with pytest.raises(UserError, match="pip install openvino-genai"):
        bench.run([f"--model={folder}", "--openvino", f"--peer-model={tmp_path}/a.gguf"])


def test_bench_refuses_a_batch_that_the_cache_cannot_hold_at_once(folder, capsys):
    flags = [f"--model={folder}", "--only=decode", "--rounds=1", "--batch-size=8", "--context=40", "--new-tokens=8"]
    with pytest.raises(UserError, match=r"--kv-cache-bytes to \d+") as refusal:
        bench.run([*flags, "--kv-cache-bytes=50000"])
    enough = next(word for word in str(refusal.value).split() if word.isdigit())
    bench.run([*flags, f"--kv-cache-bytes={enough}", "--json"])
    assert json.loads(capsys.readouterr().out)["decode"]["batch_size"] == 8


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["frobnicate"], "unknown command 'frobnicate'"),
        (["generate", "--prompt=a"], "--model is required"),
        (["generate", "--model=m"], "there is no prompt"),
        (["generate", "--model=m", "--prompt="], "--prompt is empty"),
        (["generate", "--model=m", "--prompt", "two", "words"], "unexpected argument 'words'"),
        (["generate", "--model=m", "--prompt=a", "--json-schema=[]"], "--json-schema must be a JSON object"),
        (["generate", "--model=m", "--prompt=a", "--logprobs=1"], "--logprobs needs --json"),
        (["generate", "--model=/no/such/model", "--prompt=a"], "there is no folder '/no/such/model'"),
    ],
)
def test_a_mistake_is_one_line(argv, message):
    code, out, err = treadle(*argv)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("words", [("eval", "--help"), ("help", "eval")])
def test_help_is_for_one_command(words):
    code, out, _ = treadle(*words)
    assert (code, "--text-file" in out, "--temperature" in out) == (0, True, False)


@pytest.mark.parametrize("expected", [130, 141], ids=["ctrl-c", "closed pipe"])
def test_an_interruption_ends_cleanly(folder, expected):
    with start("generate", "--model", folder, "--prompt=a", "--ignore-eos", "--max-new-tokens=99999") as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT) if expected == 130 else process.stdout.close()
        assert (process.stderr.read().count(b"\n"), process.wait()) == (1, expected)


# The process signals itself when Python first raises this audit event, with an argument that ends so.
SIGNALLED = """
import signal, sys
from treadle.cli.main import main
number, event, ending = (sys.argv.pop(1) for _ in range(3))
signal.signal(int(number), signal.SIG_DFL)
sent = []
def hook(name, arguments):
    if name == event and str(arguments[0]).endswith(ending) and not sent:
        sent.append(number)
        signal.raise_signal(int(number))
sys.addaudithook(hook)
main()
"""


def test_ctrl_c_while_numpys_extension_imports(folder):
    flags = ["generate", "--model", folder, "--prompt=a"]
    assert treadle(int(signal.SIGINT), "import", "numpy.exceptions", *flags, program=("-c", SIGNALLED)) == (130, "", "")


def test_sigterm_during_convert_leaves_nothing(folder, tmp_path):
    flags = ["convert", "--model", folder, "--output-dir", tmp_path / "out"]
    code, _, err = treadle(int(signal.SIGTERM), "open", ".partial/config.json", *flags, program=("-c", SIGNALLED))
    assert (code, "Traceback" in err, list(tmp_path.iterdir())) == (-signal.SIGTERM, False, [])


def test_the_answers_need_neither_stdin_nor_stderr(folder):
    words = [sys.executable, "-m", "treadle.cli.main", "generate", f"--model={folder}", "--prompt=a", "--prompt=b"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    out = subprocess.check_output(["sh", "-c", '"$@" --max-new-tokens=9 <&- 2>&-', "sh", *words], env=environment)
    assert out.decode() == "".join(output.text + "\n" for output in LLM(folder).generate(["a", "b"], SHORT))


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--prompt-file"], "one\ntwo".encode("utf-16-le"), " has NUL characters"),
        (["--prompt-jsonl"], '"one"'.encode("utf-16-be"), " has NUL characters"),
        (["--prompt-file"], b"one\n\n" + b"word " * 50, ", line 3: the prompt has"),
        (["--chat", "--prompt-file"], b"one\n\n" + b"word " * 5000, ", line 3: the conversation has"),
        (["--prompt-jsonl"], b'"one"\n\n{"prompt": ""}', ", line 3: the prompt is empty"),
        (["--prompt-jsonl"], b'"one"\n"\\ud800"', ", line 2: "),
    ],
    ids=["utf-16-le", "utf-16-be", "long", "long chat", "empty", "surrogate"],
)
def test_a_bad_prompt_is_named_by_its_file_and_line(folder, tmp_path, flags, content, message):
    (path := tmp_path / "prompts").write_bytes(content)
    with pytest.raises(UserError) as refusal:
        generate.run([f"--model={folder}", "--max-context=64", "--prompt=a", *flags, str(path)])
    assert str(refusal.value).startswith(f"{path}{message}")


def test_chat_names_the_line_that_is_not_utf_8(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n" + "hello".encode("utf-16-le"))))
    with pytest.raises(UserError, match=r"^stdin, line 2: it has NUL characters"):
        chat.run([f"--model={folder}"])


def test_llms_keywords_mirror_the_flags():
    keywords = {name: parameter.default for name, parameter in inspect.signature(LLM).parameters.items()}
    assert keywords == dataclasses.asdict(Options())
