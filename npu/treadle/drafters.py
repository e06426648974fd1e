"""Which kind of drafting a run uses, and its draft model."""

import dataclasses

from treadle.parallel.plan import Plan
from treadle.settings import DrafterName, Settings
from treadle.source import Source, open_source
from treadle.text.tokenizer import Tokenizer
from treadle_common.errors import UserError

_SAMPLE = "A draft model's 1,024 tokens \u2014 na\u00efve or not \u2014 must mean\n\tthe same: \u540c\u3058."


def choose_drafter(settings: Settings, source: Source) -> Settings:
    """Leaves `drafter` at `auto` only if nothing drafts."""
    if not settings.next_n:
        if settings.drafter != "auto":
            raise UserError(f"--drafter {settings.drafter} needs --next-n, the number of drafts in a step")
        unused = [*settings.unused, *["draft_model_path (next_n is 0)"] * bool(settings.draft_model_path)]
        return dataclasses.replace(settings, unused=unused)
    best: DrafterName = "model" if settings.draft_model_path else "mtp" if source.spec.predictor else "lookup"
    drafter = best if settings.drafter == "auto" else settings.drafter
    if drafter == "model" and not settings.draft_model_path:
        raise UserError("--drafter model needs --draft-model-path")
    if drafter == "mtp" and not source.spec.predictor:
        raise UserError(f"{source.name} has no MTP layer; use --drafter lookup, or --draft-model-path")
    return dataclasses.replace(settings, drafter=drafter)


def open_draft_model(settings: Settings, source: Source) -> Source | None:
    """Every rank holds the whole of it."""
    if settings.drafter != "model" or not settings.draft_model_path:
        return None
    draft = open_source(settings.draft_model_path, None, source.vocab_file, random_weights=settings.random_weights)
    draft.settle(dataclasses.replace(settings, plan=Plan(), max_context=None))
    return dataclasses.replace(draft, spec=dataclasses.replace(draft.spec, predictor=None))


def check_tokenizer(draft: Source, model_name: str, tokenizer: Tokenizer) -> None:
    if draft.tokenizer().encode(_SAMPLE, False) != tokenizer.encode(_SAMPLE, False):
        raise UserError(f"{draft.name} has another tokenizer than {model_name}, so it cannot draft for it")
