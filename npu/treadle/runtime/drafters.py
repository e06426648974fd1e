"""Which kind of drafting a run uses, and its draft model."""

from dataclasses import replace

from treadle.config.plan import Plan
from treadle.runtime.settings import Settings, check_engine
from treadle.runtime.source import Source, open_source
from treadle_common.errors import UserError

_SAMPLE = "A draft model's 1,024 tokens \u2014 na\u00efve or not \u2014 must mean\n\tthe same: \u540c\u3058."


def choose_drafter(settings: Settings, source: Source) -> str | None:
    if not settings.next_n:
        return None
    best = "model" if settings.draft_model_path else "mtp" if source.spec.predictor else "lookup"
    drafter = best if settings.drafter == "auto" else settings.drafter
    if drafter == "model" and not settings.draft_model_path:
        raise UserError("--drafter model needs --draft-model-path")
    if drafter == "mtp" and not source.spec.predictor:
        raise UserError(f"{source.name} has no MTP layer; use --drafter lookup, or --draft-model-path")
    return drafter


def open_draft_model(settings: Settings, source: Source) -> Source:
    """Every rank holds the whole of it."""
    assert settings.draft_model_path
    draft = open_source(settings.draft_model_path, None, source.vocab_file, random_weights=settings.random_weights)
    if draft.spec.pooling:
        raise UserError(f"{draft.name} is an embedding or reranking model, so it cannot draft")
    if draft.manifest and draft.is_engine:
        check_engine(draft.folder, draft.manifest, settings.device, settings.backend, Plan())
    samples = (each.tokenizer().encode(_SAMPLE, False) for each in (draft, source))
    if not settings.random_weights and next(samples) != next(samples):
        raise UserError(f"{draft.name} has another tokenizer than {source.name}, so it cannot draft for it")
    return replace(draft, spec=replace(draft.spec, predictor=None)).as_run(settings)
