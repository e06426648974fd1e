"""A GGUF file's vocabulary, as the tokenizer files of a Hugging Face folder. It splits text as llama.cpp does."""

import base64
import json
import re
from typing import Any

from tokenizers import normalizers

from treadle.config.json_file import Config
from treadle.text.tokenizer_config import SPACE
from treadle_common.errors import UserError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "", after_signs: str = "/", limit: str = "") -> str:
    upper, lower = f"[{_UPPER}{limit}]", f"[{_LOWER}{limit}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}"


# By the names in `tokenizer.ggml.pre`, the patterns that cut a text in turn.
_PATTERNS = {
    "gpt-2 phi-2 mpt olmo granite-docling roberta-bpe": [_GPT2],
    "smollm starcoder refact command-r": [_DIGIT, _GPT2],
    "llama3 llama-v3 llama-bpe falcon3 lfm2 dbrx smaug-bpe glm4 glm5": [_words(_DIGITS)],
    "qwen2 deepseek-r1-qwen hunyuan": [_words(_DIGIT)],
    "qwen35": [_words(_DIGIT, r"\p{L}\p{M}")],
    "tekken pixtral": [_cased_words(_DIGIT)],
    "gpt-4o llama4 minimax-m2": [_cased_words(_DIGITS, f"{_ENDINGS}?")],
    "kimi-k2": [r"\p{Han}+|" + _cased_words(_DIGITS, f"{_ENDINGS}?", after_signs="", limit=r"&&[^\p{Han}]")],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, _DIGIT],
    "deepseek-llm": [
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        _IDEOGRAPHS,
        r"\p{N}+",
    ],
    "deepseek-v3 hunyuan-dense joyai-llm": [
        _DIGITS,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    ],
}
_SPLITS = {name: patterns for names, patterns in _PATTERNS.items() for name in names.split()}
# These start with a BOS unless the file says otherwise. They, GLM's and Kimi's take a word whole if it is a token.
_LIKE_LLAMA3 = "llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral"
# A file has room for few end tokens, so these are known by their spelling.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "<|user|>", "<|observation|>", "[EOT]", "[EOS]"),
    *("<|tool_response>", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
_MODELS = ["gpt2", "llama", "gemma4", "bert", "t5"]
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def tokenizer_files(keys: Config) -> dict[str, str]:
    """The text of each, by its name in the folder."""
    tokens = keys.items("tokenizer.ggml.tokens", str)
    kinds = keys.items("tokenizer.ggml.token_type", int) or [_NORMAL] * len(tokens)
    if not tokens or len(kinds) != len(tokens):
        raise UserError(f"{keys.where} has {len(tokens)} tokens, and {len(kinds)} types for them")
    model, pre = keys.choice("tokenizer.ggml.model", _MODELS), keys.text("tokenizer.ggml.pre", "")
    if model == "bert":
        tokens = list(map(_as_word_piece, tokens, kinds))
    ids = {token: index for index, token in enumerate(tokens)}
    stated = {
        role: _token_id(keys, tokens, role)
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding")
        if f"tokenizer.ggml.{role}_token_id" in keys
    }
    ends = {stated[role] for role in ("eos", "eot", "eom") if role in stated} | _spelt_ends(ids, kinds)
    if model == "gpt2":
        definition = _byte_level(keys, ids, pre)
    elif model == "bert":
        definition = _word_piece(keys, ids, tokens)
    else:
        definition = _unigram(keys, tokens) if model == "t5" else _sentencepiece(keys, ids, tokens, kinds)
    strips = any(name in keys.text("general.name", "").lower() for name in ("phi-3", "phi3")) and model == "llama"
    flags = dict.fromkeys(["single_word", "lstrip", "normalized"], False)
    definition["added_tokens"] = [
        {"id": index, "content": token, "special": kind != _USER_DEFINED or index in ends, **flags}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if (kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or index in ends) and token and ids[token] == index
    ]
    usual = {"bos": model in ("llama", "gemma4") or pre in _LIKE_LLAMA3, "eos": model == "t5"}
    before, after = (
        [stated[role]] if role in stated and keys.switch(f"tokenizer.ggml.add_{role}_token", adds) else []
        for role, adds in usual.items()
    )
    definition.setdefault("post_processor", _surrounding(before, after, tokens))
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    settings: dict[str, Any] = {name: tokens[stated[role]] for role, name in names.items() if role in stated}
    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    settings["chat_template"] = [{"name": n, "template": keys.text(key)} for n, key in templates.items() if key in keys]
    generation = {"eos_token_id": sorted(ends)} | {
        name: keys.values[key] for own, name in _SAMPLING.items() if (key := f"general.sampling.{own}") in keys
    }
    files = {"tokenizer.json": definition, "tokenizer_config.json": settings, "generation_config.json": generation}
    return {name: json.dumps(content) for name, content in files.items()}


def unused_sampling(keys: Config) -> list[str]:
    """The file's defaults for sampling that Treadle has no setting for."""
    stated = (key for key in keys if key.startswith("general.sampling.") and keys.values[key])
    return [key for key in stated if key.removeprefix("general.sampling.") not in _SAMPLING]


def _spelt_ends(ids: dict[str, int], kinds: list[int]) -> set[int]:
    spelt = {token for token in _END_TOKENS if token in ids and kinds[ids[token]] != _NORMAL}
    spelt |= {"<end_of_turn>"} & ids.keys()  # Early files of Gemma call it a normal token.
    if "<|return|>" in spelt:  # In gpt-oss, a message ends and the answer goes on.
        spelt.discard("<|end|>")
    if "<|observation|>" not in spelt:  # Only GLM ends its answer by starting the next turn.
        spelt.discard("<|user|>")
    return {ids[token] for token in spelt}


def _surrounding(before: list[int], after: list[int], tokens: list[str]) -> dict[str, Any]:
    first, last = ([{"SpecialToken": {"id": str(i), "type_id": 0}} for i in each] for each in (before, after))
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    known = {str(i): {"id": str(i), "ids": [i], "tokens": [tokens[i]]} for i in before + after}
    pair = [*single, *last, {"Sequence": {"id": "B", "type_id": 0}}, *last]  # As in RoBERTa.
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": known}


def _stated_merges(keys: Config, ids: dict[str, int]) -> list[tuple[str, str]]:
    """One that makes no token can never be of use."""
    merges = ((*merge[1:].partition(" "), merge[:1]) for merge in keys.items("tokenizer.ggml.merges", str))
    pairs = ((first + left, right) for left, _, right, first in merges)
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _byte_level(keys: Config, ids: dict[str, int], pre: str) -> dict[str, Any]:
    if pre not in _SPLITS:
        problem = f"the unknown pre-tokenizer {pre!r}" if pre else "no tokenizer.ggml.pre; convert it again"
        raise UserError(f"{keys.where} has {problem}; Treadle knows {', '.join(sorted(_SPLITS))}")
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    cuts = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in _SPLITS[pre]]
    takes_whole = pre in (*_LIKE_LLAMA3, "glm4", "glm5", "kimi-k2")
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, to_bytes]},
        "model": {"type": "BPE", "vocab": ids, "merges": _stated_merges(keys, ids), "ignore_merges": takes_whole},
        "decoder": to_bytes,
    }


def _sentencepiece(keys: Config, ids: dict[str, int], tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    """With no list of merges, two neighbours join if that makes a token, the one with the highest score first."""
    is_scored = keys.text("tokenizer.ggml.model") == "llama"
    if is_scored:
        scores = _scores(keys, tokens)
        ranked = sorted((token for token in ids if kinds[ids[token]] == _NORMAL), key=lambda token: -scores[ids[token]])
        splits = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
    else:
        merges = _stated_merges(keys, ids)
    has_space = keys.switch("tokenizer.ggml.add_space_prefix", is_scored)
    encoding = [{"type": "Prepend", "prepend": SPACE}] * has_space + [_replacing(" ", SPACE)]
    decoding = [_replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoding += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_space
    return {
        "normalizer": {"type": "Sequence", "normalizers": encoding},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoding},
    }


def _scores(keys: Config, tokens: list[str]) -> list[float]:
    if len(scores := keys.items("tokenizer.ggml.scores", float)) != len(tokens):
        raise UserError(f"{keys.where} has {len(tokens)} tokens, and {len(scores)} scores for them")
    return scores


def _token_id(keys: Config, tokens: list[str], role: str, usual: int | None = None) -> int:
    return keys.size(f"tokenizer.ggml.{role}_token_id", usual, least=0, most=len(tokens) - 1)


def _unigram(keys: Config, tokens: list[str]) -> dict[str, Any]:
    """SentencePiece's other model, which XLM-RoBERTa has."""
    scheme = "always" if keys.switch("tokenizer.ggml.add_space_prefix", False) else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
    cuts = [{"type": "WhitespaceSplit"}] * keys.switch("tokenizer.ggml.remove_extra_whitespaces", False)
    vocabulary = list(zip(tokens, _scores(keys, tokens), strict=True))
    return {
        "normalizer": _character_map(keys),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, spaces]},
        "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": _token_id(keys, tokens, "unknown", 2)},
        "decoder": spaces,
    }


def _character_map(keys: Config) -> dict[str, Any] | None:
    if not (table := bytes(each & 255 for each in keys.items("tokenizer.ggml.precompiled_charsmap", int))):
        return None
    try:
        normalizers.Precompiled(table)  # Inside a tokenizer.json, a damaged one makes the library panic.
    except Exception as error:  # It raises nothing narrower.
        raise UserError(f"{keys.where}: tokenizer.ggml.precompiled_charsmap is damaged; fetch it again") from error
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}


def _as_word_piece(token: str, kind: int) -> str:
    """The converter marks where a word starts, and WordPiece where it goes on. Early files leave brackets bare."""
    if kind in (_UNKNOWN, _CONTROL) or re.fullmatch(r"\[.+\]", token):
        return token
    return token[1:] if token.startswith(SPACE) else f"##{token}"


def _word_piece(keys: Config, ids: dict[str, int], tokens: list[str]) -> dict[str, Any]:
    roles = {"unknown": 100, "bos": 101, "seperator": 102}  # So the key is spelt.
    unknown, first, last = (_token_id(keys, tokens, *each) for each in roles.items())
    lowers = keys.switch("tokenizer.ggml.normalizer.lowercase", True)
    cleaning = {"lowercase": lowers, "strip_accents": keys.switch("tokenizer.ggml.normalizer.strip_accents", lowers)}
    pieces = {"unk_token": tokens[unknown], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": ids, **pieces},
        "post_processor": {"type": "BertProcessing", "cls": [tokens[first], first], "sep": [tokens[last], last]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    }


def _replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
