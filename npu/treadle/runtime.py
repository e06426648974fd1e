"""Loads a model, and joins the layers that run it. `LLM` and the server are two fronts on this."""

import contextlib
import dataclasses
import functools
import os

import torch

from treadle.backends.interface import Backend
from treadle.configure import report_unused
from treadle.crew import Crew
from treadle.drafters import check_tokenizer, choose_drafter, open_draft_model
from treadle.engine.drafting import Drafter, Lookup, ModelDrafter
from treadle.engine.engine import Engine
from treadle.measure.trace import Trace
from treadle.models.decoder import Decoder
from treadle.models.prediction import Prediction
from treadle.models.spec import MixtureSpec
from treadle.parallel.ranks import Ranks
from treadle.parallel.relay import Relay
from treadle.parallel.sharding import shard
from treadle.parallel.teams import Teams
from treadle.placement import Placement, Seat, formats_for, make_backend, place, report
from treadle.prompts import Prompts
from treadle.settings import Settings
from treadle.source import Source, open_source
from treadle.step import RunStep, Step

_OPERATORS = ("embed", "rms_norm", "linear", "linear_heads", "route", "experts", "attention", "latent_attention")


class Runtime:
    """With several ranks, each makes one. Only rank 0 steps its engine, while the others call `crew.follow`."""

    placement: Placement

    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: Settings,
        revision: str | None = None,
        vocab_file: str | os.PathLike[str] | None = None,
    ) -> None:
        plan = settings.plan
        ranks = Ranks(plan.world_size) if plan.world_size > 1 else None
        together = ranks.together if ranks else contextlib.nullcontext
        seat = Seat(ranks.rank, ranks.local_rank, *ranks.neighbours()) if ranks else Seat()
        with together():
            self._open(model, settings, revision, vocab_file, seat)
        groups = {}
        if ranks:
            # One scheduler hands out pages for all.
            limits = self.placement.limits
            pages, context = map(min, zip(*ranks.pool([limits.pages, limits.context]), strict=True))
            limits = dataclasses.replace(limits, pages=pages, context=context)
            self.placement = dataclasses.replace(self.placement, limits=limits)
            relay = Relay(self.placement.device)
            groups = ranks.groups(plan, self.placement.device, relay.pause)
        with together(), self.source.tensors.checked_ahead(self.placement.threads):
            self.prompts = Prompts(self.source, self.placement.limits.context)
            if self._draft and not settings.random_weights:
                check_tokenizer(self._draft, self.source.name, self.prompts.tokenizer)
            self.trace = self.settings.trace_folder and Trace(self.settings.trace_folder, seat.rank)
            backend = self._make_backend()
            if self.trace:
                self._instrument(self.trace, backend, list(groups.values()))
            rows = torch.float32 if self.placement.backend == "cpu" else backend.formats.dtype
            decoders = self._load(backend, Teams(plan, groups, backend, self._spec.width, rows), show=not seat.rank)
        programs = self._prepare(backend, *decoders)  # Capturing a graph runs its collectives, so all must have loaded.

        limits, self.crew = self.placement.limits, None
        run = {name: lanes[0] for name, lanes in programs.items()}
        if ranks:
            sizes = {"vocabulary": self._spec.vocabulary, "spare_page": limits.pages}
            self.crew = Crew(ranks, plan, programs, relay, **sizes, in_lockstep=self._in_lockstep)
            run = {name: functools.partial(self.crew.lead, name) for name in programs}
        self.engine = Engine(run["model"], limits, plan.attn_dp_size, self._make_drafter(run.get("draft")))
        if not seat.rank:
            report_unused(self.settings)
            report(self.placement, self.source.spec, self.settings, backend)

    def _open(
        self,
        model: str | os.PathLike[str],
        settings: Settings,
        revision: str | None,
        vocab_file: str | os.PathLike[str] | None,
        seat: Seat,
    ) -> None:
        """Settles everything that needs no weights."""
        self.source = source = open_source(
            model,
            revision,
            vocab_file,
            vet=lambda spec: place(shard(spec, settings.plan, seat.rank, False), torch.bfloat16, settings, seat),
            rank=seat.rank,
            random_weights=settings.random_weights,
        )
        self.settings = settings = choose_drafter(source.settle(settings), source)
        if settings.micro_batches and settings.plan.world_size == 1:
            unused = [*settings.unused, "micro_batch_mode"]
            self.settings = settings = dataclasses.replace(settings, micro_batches=False, unused=unused)
        self._draft: Source | None = open_draft_model(settings, source)
        spec = source.spec if settings.drafter == "mtp" else dataclasses.replace(source.spec, predictor=None)
        self._spec = shard(spec, settings.plan, seat.rank, formats_for(settings, source.dtype).int8)
        self.placement = place(self._spec, source.dtype, settings, seat, self._draft.spec if self._draft else None)

    @property
    def _has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, MixtureSpec) for layer in self._spec.all_layers)

    @property
    def _in_lockstep(self) -> bool:
        """Whether replicas exchange rows."""
        plan = self.settings.plan
        sizes = [plan.dense_tp_size, plan.embed_tp_size, plan.lmhead_tp_size, plan.world_size * self._has_experts or 1]
        return any(plan.attn_tp_size % size for size in sizes)

    def _make_backend(self) -> Backend:
        settings, limits, plan = self.settings, self.placement.limits, self.settings.plan
        # A draft model's step has one more token for each sequence, and the crew needs a spare page.
        tokens, pages = limits.tokens + limits.sequences * bool(self._draft), limits.pages + (plan.world_size > 1)
        # An accelerator's graphs have fixed shapes, and cannot return to Python half way.
        is_dynamic = self._in_lockstep or (self._has_experts and plan.moe_ep_size > 1)
        if self.placement.backend != "cpu" and (is_dynamic or settings.micro_batches or settings.drafter == "mtp"):
            settings = dataclasses.replace(settings, exe_mode="eager")
        limits = dataclasses.replace(limits, tokens=tokens, pages=pages)
        return make_backend(dataclasses.replace(self.placement, limits=limits), settings)

    def _load(self, backend: Backend, teams: Teams, show: bool) -> tuple[Decoder, Decoder | None]:
        with self.source.progress("Loading weights", show):
            decoder = Decoder(self._spec, self.source.weights(backend), teams)
        if not (draft := self._draft):
            return decoder, None
        with draft.progress("Loading the draft model", show):
            return decoder, Decoder(draft.spec, draft.weights(backend))

    def _prepare(self, backend: Backend, decoder: Decoder, draft: Decoder | None) -> dict[str, list[RunStep]]:
        """The `model`, once for each micro-batch, and the `draft` model or layer if there is one."""
        lanes = range(2 if self.settings.micro_batches else 1)
        if self.settings.drafter == "mtp":
            prediction = Prediction(decoder, backend)
            programs = {"model": [prediction.model() for _ in lanes], "draft": [prediction.layer()]}
        else:
            programs = {"model": [backend.prepare(decoder.forward) for _ in lanes]}
        if draft:
            programs["draft"] = [backend.prepare(draft.forward)]
        if trace := self.trace:
            return {name: [trace.wrap(name, run, _step_sizes) for run in runs] for name, runs in programs.items()}
        return programs

    def _make_drafter(self, run_step: RunStep | None) -> Drafter | None:
        next_n, replicas = self.settings.next_n, self.settings.plan.attn_dp_size
        if run_step is None:
            return Lookup(next_n) if next_n else None
        vocabulary = min(self._spec.vocabulary, (self._draft or self.source).spec.vocabulary)
        return ModelDrafter(next_n, run_step, replicas=replicas, is_mtp=not self._draft, vocabulary=vocabulary)

    def _instrument(self, trace: Trace, backend: Backend, groups: list[object]) -> None:
        """A replayed step is one call, so operators show only when they run one by one."""
        spans = [(group, name) for group in groups for name in ("trade", "total")]
        spans += [(backend, name) for name in _OPERATORS if self.settings.exe_mode == "eager"]
        for owner, name in spans:
            setattr(owner, name, trace.wrap(name, getattr(owner, name)))


def _step_sizes(step: Step) -> dict[str, int]:
    return {"tokens": len(step.token_ids), "outputs": len(step.output_rows)}
