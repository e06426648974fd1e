"""Loads a model, and joins the layers that run it. `LLM` and the server are two fronts on this."""

import os

import torch

from treadle.engine.engine import Engine
from treadle.models.decoder import Decoder
from treadle.placement import make_backend, place, report
from treadle.prompts import Prompts
from treadle.settings import Settings
from treadle.source import open_source


class Runtime:
    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: Settings,
        revision: str | None = None,
        vocab_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self.source = source = open_source(
            model, revision, vocab_file, lambda spec: place(spec, torch.bfloat16, settings)
        )
        settings = source.settle(settings)
        self.placement = place(source.spec, source.dtype, settings)
        self.prompts = Prompts(source, self.placement.limits.context)
        backend = make_backend(self.placement, settings)
        with source.progress("Loading weights"):
            decoder = Decoder(source.spec, source.weights(backend))
        self.engine = Engine(backend.prepare(decoder.forward), self.placement.limits)
        report(self.placement, source.spec, settings, backend)
