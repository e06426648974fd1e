"""TensorRT-LLM's engine flow, which ended with version 1.2: convert_checkpoint.py, trtllm-build and two scripts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from treadle_common.errors import UserError
from treadle_qualify import task
from treadle_qualify.drivers import launch
from treadle_qualify.drivers.interface import Measurement
from treadle_qualify.job import Job
from treadle_qualify.upstream import scripts
from treadle_qualify.upstream.convert import as_flags
from treadle_qualify.upstream.venv import python

_PRINT_VERSION = "import importlib.metadata as metadata; print(metadata.version('tensorrt_llm'))"
_PROMPTS_IN_A_RUN = 64  # They are one batch, and one command line.

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class TensorRTLLM:
    """Runs the scripts of a TensorRT-LLM checkout with the `python3` on PATH.

    Attributes:
      model: the converter's --model_dir, as a folder or a hub name. For Grok that is xAI's code.
      example_root: the folder of the family's convert_checkpoint.py.
      weights_dir: Grok's weights.
      vocab_file: a SentencePiece model, in place of the model's tokenizer.
      convert_flags, build_flags: more flags, by name. True is a bare flag.
      dataset_dir: where ccdv/cnn_dailymail is. With it, summarize.py runs too, and gives ROUGE, speed and perplexity.
      rouge_dir: summarize.py's copy of the metric.
      rouge1_threshold: summarize.py's own gate.
    """

    model: Folder
    _: KW_ONLY
    example_root: Folder
    dtype: str = "bfloat16"
    weight_only: bool = False
    tp: int = 1
    pp: int = 1
    weights_dir: Folder | None = None
    vocab_file: Folder | None = None
    convert_flags: Mapping[str, object] = field(default_factory=dict)
    build_flags: Mapping[str, object] = field(default_factory=dict)
    dataset_dir: Folder | None = None
    rouge_dir: Folder | None = None
    rouge1_threshold: float = 15

    def __str__(self) -> str:
        return f"TensorRT-LLM: {self.model}, {'int8' if self.weight_only else self.dtype} weights, TP {self.tp}"

    def run(self, job: Job) -> Measurement:
        if job.task.chat:
            raise UserError("TensorRT-LLM's run.py takes no chat template; write it into the prompt")
        if job.wants_perplexity and not self.dataset_dir:
            raise UserError("TensorRT-LLM's perplexity comes from summarize.py, which needs a dataset_dir")
        example, model = _existing(self.example_root), launch.model_folder(self.model)
        _existing(example / "convert_checkpoint.py")
        ranks = self.tp * self.pp
        launcher = [*(launch.mpirun(ranks) if ranks > 1 else []), python()]
        tokenizer = {"vocab_file": _existing(self.vocab_file)} if self.vocab_file else {"tokenizer_dir": model}
        engine = job.folder / "engines"
        summarize = self._summarize_command(job, example, engine, tokenizer) if self.dataset_dir else None
        self._build(job, self._convert(job, example, model), engine)

        def generate(prompts: Sequence[str], **flags: object) -> list[str]:
            # argparse would take a prompt that starts with a hyphen for a flag, and mpirun a colon for its own.
            texts = [" " + prompt if prompt.startswith("-") or prompt == ":" else prompt for prompt in prompts]
            script = f"{scripts.examples_folder(example)}/run.py"
            options = as_flags({"engine_dir": engine, **flags, **tokenizer})
            command = job.call([*launcher, script, "--input_text", *texts, *options])
            answers = scripts.printed_answers(command.output)
            if len(answers) != len(prompts):
                raise command.failure(f"run.py printed {len(answers)} answers to {len(prompts)} prompts")
            return answers

        sampled = None
        if job.task.sampling_prompt is not None:
            with job.stage("run"):
                (sampled,) = generate(
                    [job.task.sampling_prompt],
                    max_output_len=task.SAMPLING_TOKENS,
                    top_p=1,
                    top_k=task.SAMPLING_TOP_K,
                    temperature=task.SAMPLING_TEMPERATURE,
                    random_seed=task.SAMPLING_SEED,
                )
        scores: dict[str, float] = {}
        summaries: list[str] = []
        with job.stage("summarize"):
            if summarize:
                command = job.call([*launcher, *summarize])
                scores = scripts.printed_scores("\n".join(command.stdout + command.stderr))
                if "rouge1" not in scores:
                    raise command.failure("summarize.py ended well but printed no ROUGE-1")
            # summarize.py gives only means. The other gates need each answer, on the same articles as the reference.
            for start in range(0, len(job.prompts), _PROMPTS_IN_A_RUN):
                batch = job.prompts[start : start + _PROMPTS_IN_A_RUN]
                summaries += generate(batch, max_output_len=job.task.max_new_tokens)
        return Measurement(
            summaries=summaries,
            sampled=sampled,
            tokens_per_second=scores.get("tokens per second"),
            perplexity=scores.get("perplexity"),
            own_rouge={name: score for name, score in scores.items() if name.startswith("rouge")},
        )

    def _convert(self, job: Job, example: Path, model: Path) -> Path:
        with job.stage("version"):
            version = job.call([python(), "-c", _PRINT_VERSION]).output
        # Given a weights_dir that is not there, the converter would silently look elsewhere.
        weights = _existing(self.weights_dir) if self.weights_dir else None
        workers = self.tp * self.pp
        flags = {"dtype": self.dtype, "tp_size": self.tp, "pp_size": self.pp, "workers": workers > 1 and workers}
        options = as_flags({**flags, "use_weight_only": self.weight_only, **self.convert_flags})

        def convert(output: Path) -> None:
            script = f"{example}/convert_checkpoint.py"
            folders = as_flags({"model_dir": model, "output_dir": output})
            job.call([python(), script, *folders, *options, *as_flags({"weights_dir": weights})])

        named = [value for value in self.convert_flags.values() if isinstance(value, str | os.PathLike)]
        files = [Path(value) for value in named if os.path.isabs(value) and os.path.exists(value)]
        return job.convert([model, example, *filter(None, [weights]), *files], [version, options], convert)

    def _build(self, job: Job, checkpoint: Path, engine: Path) -> None:
        flags = {
            "checkpoint_dir": checkpoint,
            "output_dir": engine,
            "workers": self.tp * self.pp,
            "gpt_attention_plugin": self.dtype,
            "gemm_plugin": self.dtype,
            "moe_plugin": self.dtype,
            "paged_kv_cache": "enable",
            "remove_input_padding": "enable",
            "gather_context_logits": job.wants_perplexity,
        }
        with job.stage("build"):
            job.call(["trtllm-build", *as_flags({**flags, **self.build_flags})])

    def _summarize_command(self, job: Job, example: Path, engine: Path, tokenizer: Mapping[str, Path]) -> list[str]:
        return scripts.generate_summary_cmd(
            example,
            engine_dir=engine,
            data_type=self.dtype,
            **tokenizer,
            tensorrt_llm_rouge1_threshold=self.rouge1_threshold,
            eval_task="summarize",
            dataset_dir=self.dataset_dir and _existing(self.dataset_dir),
            rouge_dir=self.rouge_dir and _existing(self.rouge_dir),
            eval_ppl=job.wants_perplexity,
            tensorrt_llm_ppl_threshold=job.wants_perplexity and "inf",  # The run's own gate judges it.
        )


def _existing(path: Folder) -> Path:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist")
    return Path(path).absolute()
