"""Loads a model, and joins the layers that run it. `LLM`, the commands and the server are fronts on this."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from treadle.backends.interface import AnyBackend, Setup
from treadle.backends.registry import BACKENDS
from treadle.backends.step import Logits, RunStep
from treadle.config.sampling import Sampling, checkpoint_defaults
from treadle.distributed import context_parallel
from treadle.distributed.peers import Peers, join_peers
from treadle.distributed.plan import holds_experts_only
from treadle.distributed.ranks import Ranks
from treadle.engine.drafting.drafter import Drafter
from treadle.engine.drafting.lookup import Lookup
from treadle.engine.drafting.model import ModelDrafter
from treadle.engine.encoder import EncoderEngine
from treadle.engine.engine import Engine
from treadle.engine.request import Request
from treadle.model.decoder import Decoder
from treadle.model.expert_server import ExpertServer
from treadle.model.layers.kind import Builder
from treadle.model.prediction import Prediction
from treadle.model.spec import Spec
from treadle.runtime import progress
from treadle.runtime.drafters import choose_drafter, open_draft_model
from treadle.runtime.embedder import Embedder, Pooled, check_settings, token_limit
from treadle.runtime.executor import Executor
from treadle.runtime.loop import Loop
from treadle.runtime.memory import Precision
from treadle.runtime.outputs import Piece
from treadle.runtime.placement import Placement, RankInfo, check_own_device, place, report
from treadle.runtime.prompts import Prompt, Prompts
from treadle.runtime.requests import Decoding, Generation, Scoring
from treadle.runtime.settings import Settings
from treadle.runtime.source import open_source
from treadle.runtime.trace import Trace
from treadle.text.conversation import Conversation
from treadle_common.errors import TreadleError, UserError

OnError = Callable[[int, TreadleError], object]
"""Is given a request's index, and why it failed."""
Programs = dict[str, list[RunStep]]
"""A rank's part of the `model`, once for each micro-batch, and of the `draft` model or layer if it has any."""
Text = TypeVar("Text", bound=Prompt)

_TEXTS_AT_ONCE = 1024


class Runtime:
    """With several ranks, each makes one. Only rank 0 steps its engine, while the others call `executor.follow`."""

    def __init__(self, settings: Settings) -> None:
        self.settings, plan = settings, settings.plan
        ranks = Ranks(plan.world_size) if plan.world_size > 1 else None
        together = ranks.together if ranks else contextlib.nullcontext
        where = RankInfo(ranks.rank, ranks.local_rank, *ranks.neighbours()) if ranks else RankInfo()
        with together():
            placement, peers = self._open(where), Peers()
        if ranks:
            with together():
                check_own_device(placement.device, where, ranks.all_gather)
            placement = _agree(placement, ranks)
            peers = join_peers(ranks, plan, placement.device, placement.limits)
        self.placement, limits = placement, placement.limits
        with together(), self.source.tensors.checked_ahead(placement.threads):
            pools = bool(self._spec.pooling)
            context = token_limit(self.source, settings, limits.context) if pools else limits.context
            self.prompts = Prompts(self.source, context, settings.chat_template, settings.adapters)
            self._embedder = Embedder(self.source, self.prompts) if pools else None
            self.sampling_defaults = checkpoint_defaults(self.source.folder) if settings.generation_config else {}
            """The fields of `Sampling` that the checkpoint gives. What a recipe or a request states wins."""
            self.sampling = Sampling(**self.sampling_defaults | dict(settings.recipe_sampling))
            """For a call that states none."""
            self.trace = settings.trace_folder and Trace(settings.trace_folder, where.rank)
            backend = self._make_backend(peers)
            if self.trace:
                self.trace.instrument(peers.groups.values(), backend if settings.exe_mode == "eager" else None)
            prepare = self._load(
                peers.shared_cache.around(backend) if peers.shared_cache else backend, peers, where.rank
            )
        programs = prepare()  # Capturing a graph runs its collectives, so all must have loaded.
        if trace := self.trace:
            programs = {name: [trace.wrap_step(name, run) for run in runs] for name, runs in programs.items()}

        run, self.executor = {name: lanes[0] for name, lanes in programs.items()}, None
        if ranks:
            self.executor = Executor(ranks, peers, programs, limits, self._spec.vocabulary, self._in_lockstep)
            run = {name: functools.partial(self.executor.lead, name) for name in ("model", "draft")}
        drafter = self._make_drafter(run.get("draft"))
        self.engine: Engine | EncoderEngine = (
            EncoderEngine(run["model"], limits)
            if self._spec.is_encoder
            else Engine(run["model"], limits, plan.replicas, drafter, self.prompts.eos_ids)
        )
        self.loop = Loop(self.engine)
        if not where.rank:
            settings.report_unused()
            remarks = [f"up to {settings.next_n} drafts by {self.drafter}"] * bool(self.drafter)
            report(placement, self.source.spec, settings, backend, remarks + ["text only"] * self.source.is_multimodal)

    @property
    def embedder(self) -> Embedder:
        if not self._embedder:
            raise UserError(
                f"{self.source.name} is a language model, and cannot embed or rerank; use a model that does"
            )
        return self._embedder

    def check_generates(self) -> None:
        if self._embedder:
            kind, use = ("a reranker", "rerank") if self._embedder.is_reranker else ("an embedding model", "embed")
            raise UserError(f"{self.source.name} is {kind}, and cannot generate text or logits; it can only {use}")

    def pooled(
        self, texts: Sequence[Text], make: Callable[[Sequence[Text], int], list[Pooled]], show: bool = True
    ) -> Iterator[Logits]:
        """Each text's row. `make` is given a slice of the texts, and its start, so that few are held as tokens."""
        self.embedder.check(texts)
        with progress.bar("Embedding", len(texts), "text", show) as bar:
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                requests = make(texts[start : start + _TEXTS_AT_ONCE], start)
                for request in requests:
                    request.emit = lambda event: bar.update()
                collections.deque(self._run(requests), maxlen=0)
                yield from (request.row for request in requests)

    def requests(
        self,
        prompts: str | Iterable[Prompt | Conversation],
        sampling: Sampling | Sequence[Sampling] | None,
        on_error: OnError | None = None,
    ) -> list[Generation]:
        """Refuses any bad one before the first has started. With `on_error`, it is left out instead."""
        self.check_generates()
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        sampling = self.sampling if sampling is None else sampling
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts) or not all(isinstance(each, Sampling) for each in samplings):
            raise UserError(f"sampling must be a Sampling, or a list of one for each of the {len(prompts)} prompts")
        decodings, requests, cap = dict[int, Decoding](), [], self.settings.prompt_cap
        for index, (prompt, each) in enumerate(zip(prompts, samplings, strict=True)):
            try:
                kind = "conversation" if isinstance(prompt, Conversation) else "prompt"
                name = f"{kind} {index + 1}" if len(prompts) > 1 and not on_error else f"the {kind}"
                if isinstance(prompt, Conversation):
                    turn = self.prompts.turn(prompt, must_fit=not cap)
                    decoding, prompt = Decoding(each, self.prompts, turn), turn.token_ids
                else:
                    decoding = decodings[id(each)] = decodings.get(id(each)) or Decoding(each, self.prompts)
                prompt = self.prompts.cut(prompt, cap, keep_end=decoding.turn is not None)
                requests.append(Generation(index, self.prompts.token_ids(prompt, name, room=1), decoding))
            except UserError as error:
                if not on_error:
                    raise
                on_error(index, error)
        return requests

    def stream(self, requests: Sequence[Generation], on_error: OnError | None = None) -> Generator[Piece, None, None]:
        """A request that fails ends them all, unless there is an `on_error` to tell."""
        events = collections.deque[tuple[int, Piece | TreadleError]]()
        for request in requests:
            request.emit = functools.partial(lambda index, event: events.append((index, event)), request.index)
        with contextlib.closing(self._run(requests, raises=not on_error)) as steps:
            for _ in steps:
                while events:
                    index, event = events.popleft()
                    if isinstance(event, Piece):
                        yield event
                    elif on_error:  # Otherwise the loop raises it in its turn.
                        on_error(index, event)

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        logits = torch.empty(len(token_ids), self.prompts.vocabulary, dtype=torch.float32, device="cpu")
        collections.deque(self._run([Scoring(token_ids, logits.numpy(), self.prompts.adapter(None))]), maxlen=0)
        return logits

    def _run(self, requests: Sequence[Request], raises: bool = True) -> Generator[None, None, None]:
        try:
            yield from self.loop.run(requests, raises)
        finally:
            if self.trace:
                self.trace.save()

    def _open(self, where: RankInfo) -> Placement:
        """Settles everything that needs no weights."""
        settings = self.settings

        def own_slice(spec: Spec, stored: torch.dtype) -> tuple[Spec, Precision]:
            precision = Precision(settings, stored)
            return spec.shard(precision.shard(where.rank)), precision

        source = open_source(
            settings.base or settings.model,
            settings.revision,
            settings.vocab_file,
            vet=lambda spec: place([own_slice(spec, torch.bfloat16)], settings, where),
            rank=where.rank,
            random_weights=settings.random_weights,
        ).as_run(settings)
        self.source = source = replace(source, name=os.fspath(settings.model))
        if source.spec.pooling:
            check_settings(source.spec, settings)
        self._adapters = [source.adapter(folder) for folder in settings.adapters.values()]
        self.drafter = choose_drafter(settings, source)
        self._draft = draft = open_draft_model(settings, source) if self.drafter == "model" else None
        self._whole = source.spec if self.drafter == "mtp" else replace(source.spec, predictor=None)
        models = [own_slice(self._whole, source.dtype)]
        self._spec = models[0][0]
        if draft:
            if settings.plan.cp_size > 1:
                context_parallel.check_caches(draft.spec.state())
            spec = draft.spec if self._spec.ends else draft.spec.emptied()
            models.append((spec, Precision(settings, source.dtype, draft.quant(settings.quant))))
        return place(models, settings, where)

    @property
    def _in_lockstep(self) -> bool:
        """Whether replicas exchange rows."""
        plan = self.settings.plan
        sizes = [plan.dense_tp_size, plan.embed_tp_size, plan.lmhead_tp_size, plan.o_proj_tp_size, plan.cp_size]
        return any(plan.replica_size % size for size in [*sizes, plan.module_ranks if self._whole.has_experts else 1])

    def _make_backend(self, peers: Peers) -> AnyBackend:
        settings, placement = self.settings, self.placement
        limits = peers.shared_cache.backend_limits if peers.shared_cache else placement.limits
        # An accelerator's graphs have fixed shapes, and cannot return to Python half way.
        is_dynamic = self._in_lockstep or (self._whole.has_experts and settings.plan.moe_ep_size > 1)
        is_dynamic |= bool(peers.shared_cache or peers.counterparts or settings.micro_batches or self.drafter == "mtp")
        is_eager = settings.backend != "cpu" and is_dynamic
        setup = Setup(
            # A draft model's step has one more token for each sequence.
            replace(limits, tokens=limits.tokens + limits.sequences * bool(self._draft)),
            placement.precision.dtype,
            placement.precision.cache_dtype,
            placement.device,
            placement.threads,
            "eager" if is_eager else settings.exe_mode,
            settings.switches,
        )
        return BACKENDS[settings.backend].make(setup)

    def _load(self, backend: AnyBackend, peers: Peers, rank: int) -> Callable[[], Programs]:
        """Reads the weights, and returns what then makes them ready to run."""
        settings, rows = self.settings, torch.float32 if self.settings.backend == "cpu" else backend.dtype
        lanes = 2 if settings.micro_batches or settings.plan.enable_afd else 1
        with self.source.progress("Loading weights", not rank):
            loader = self.source.loader(backend, settings.quant)
            loader.adapters, self._adapters = self._adapters, []
            if holds_experts_only(settings.plan, rank):
                builder, count = Builder(loader, self._spec.width, peers, rows), len(self._whole.layers)
                model, mtp = (
                    ExpertServer(each, builder) for each in (self._spec.layers[:count], self._spec.layers[count:])
                )
                return functools.partial(_prepare, backend, lanes, model, mtp if self.drafter == "mtp" else None)
            decoder = Decoder(self._spec, loader, peers, rows)
        if self._spec.predictor:
            prediction = Prediction(decoder, backend)
            return lambda: {"model": [prediction.model() for _ in range(lanes)], "draft": [prediction.layer()]}
        if not (draft := self._draft) or not self._spec.ends:
            return functools.partial(_prepare, backend, lanes, decoder, None)
        with draft.progress("Loading the draft model", not rank):
            drafting = Decoder(draft.spec, draft.loader(backend, settings.quant))
        return functools.partial(_prepare, backend, lanes, decoder, drafting)

    def _make_drafter(self, run_step: RunStep | None) -> Drafter | None:
        if run_step is None or self.drafter in (None, "lookup"):
            return Lookup(self.settings.next_n) if self.drafter else None
        vocabulary = min(self._spec.vocabulary, (self._draft or self.source).spec.vocabulary)
        return ModelDrafter(self.settings.next_n, run_step, is_mtp=not self._draft, vocabulary=vocabulary)


def _prepare(
    backend: AnyBackend, lanes: int, model: Decoder | ExpertServer, draft: Decoder | ExpertServer | None
) -> Programs:
    programs = {"model": [backend.prepare(model.forward) for _ in range(lanes)]}
    return programs | ({"draft": [backend.prepare(draft.forward)]} if draft else {})


def _agree(placement: Placement, ranks: Ranks) -> Placement:
    """One scheduler hands out blocks for all."""
    limits = placement.limits
    own = [limits.sequences, limits.context, *limits.blocks.values()]
    sequences, context, *counts = map(min, zip(*ranks.all_gather(own), strict=True))
    blocks = dict(zip(limits.blocks, counts, strict=True))
    return replace(placement, limits=replace(limits, sequences=sequences, context=context, blocks=blocks))
