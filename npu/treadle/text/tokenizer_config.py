"""What the files beside tokenizer.json say about it, applied as transformers applies them."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from treadle.config.json_file import Config
from treadle_common.errors import UserError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""As SentencePiece spells it."""
# For these model types transformers takes tokenizer.json as it is, whichever class is named.
_CLASSLESS = ("mistral", "ministral", "mixtral", "granitemoe")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(folder: Path) -> Config:
    """tokenizer_config.json. Until it listed the added tokens, special_tokens_map.json had the last word."""
    own, older = (Config.read(folder / f, optional=True) for f in ("tokenizer_config.json", "special_tokens_map.json"))
    settings = own.with_defaults(**older.values) if "added_tokens_decoder" in own else own.with_values(**older.values)
    is_llama = settings.text("tokenizer_class", "").startswith("Llama")
    return settings.with_defaults(bos_token="<s>", eos_token="</s>") if is_llama else settings


def named_tokens(settings: Config) -> dict[str, str]:
    """`eos_token`, `bos_token` and their like."""
    extra = settings.values.get("extra_special_tokens")
    named = {key: value for key, value in settings.values.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {key: name for key, token in named.items() if (name := _content(token))}


def configure(tokenizer: tokenizers.Tokenizer, settings: Config, folder: Path) -> None:
    tokenizer.encode_special_tokens = settings.switch("split_special_tokens", False)
    model_type = Config.read(folder / "config.json", optional=True).text("model_type", "")
    kind = "" if model_type in _CLASSLESS else settings.text("tokenizer_class", "")
    # Byte-level tokenizers name Llama's class too, and mean nothing by it.
    if kind.startswith("Llama") and getattr(tokenizer.model, "byte_fallback", False):
        _set_first_space(tokenizer, settings.switch("add_prefix_space", True), settings.switch("legacy", False))
    elif kind.startswith("GPT2") and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = settings.switch("add_prefix_space", False)
    _add_tokens(tokenizer, settings, folder)


def _set_first_space(tokenizer: tokenizers.Tokenizer, is_added: bool, is_legacy: bool) -> None:
    """Older files put a space after every special token, whatever `legacy` says."""
    scheme = "never" if not is_added else "always" if is_legacy else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(is_added))]
    tokenizer.decoder = decoders.Sequence(steps)


def _add_tokens(tokenizer: tokenizers.Tokenizer, settings: Config, folder: Path) -> None:
    named = list(named_tokens(settings).values())
    keys = (key for key in ("additional_special_tokens", "extra_special_tokens") if key in settings)
    special = named + [name for key in keys for token in settings.items(key, object) if (name := _content(token))]
    held = {token.content: _flags(token) for token in tokenizer.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in settings:
        listing = settings.section("added_tokens_decoder")
        if not all(key.isdecimal() for key in listing):
            raise UserError(f"{listing.where} must have token ids as its keys")
        entries = {int(key): listing.section(key) for key in listing}
        ids = {entry.text("content"): token_id for token_id, entry in entries.items()}
        stated = {e.text("content"): {f: e.switch(f, False) for f in _FLAGS if f in e} for e in entries.values()}
    else:
        listing = Config.read(folder / "added_tokens.json", optional=True)
        ids = {name: listing.size(name, least=0) for name in listing}
        stated = {name: held.get(name, {"special": name in special}) for name in ids}
    wanted = {name: stated[name] for name in sorted(ids, key=ids.__getitem__)}
    for name in special:
        flags = wanted.get(name, held.get(name, {"special": True}))
        wanted[name] = flags | {"special": True} if name in named else flags
    tokenizer.add_tokens([tokenizers.AddedToken(name, **f) for name, f in wanted.items() if held.get(name) != f])
    for name, token_id in ids.items():
        if (actual := tokenizer.token_to_id(name)) != token_id:
            listing.object_to(f"{name!r} has the id {token_id}, and by tokenizer.json {actual}; make the two agree")


def _flags(token: tokenizers.AddedToken) -> dict[str, bool]:
    return {flag: getattr(token, flag) for flag in _FLAGS}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
