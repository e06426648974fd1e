"""The keys of a GGUF file's architecture, and what they say of RoPE in any."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.config.json_file import Config
from treadle.weights.gguf.header import Header
from treadle_common.errors import UserError

Values = dict[str, Any]
"""Some of config.json."""

_MOST_LAYERS = 1024
_YARN = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
# They repeat what other keys or the tensors say, or change nothing for text.
_WITHOUT_EFFECT = ("vocab_size", "attention.value_length", "rope.dimension_sections", "rope.scaling.finetuned")


class Keys:
    """Those of the file's architecture. It remembers which were read."""

    def __init__(self, header: Header, name: str, factors: Callable[[str], list[float]]) -> None:
        """`factors` reads a tensor of RoPE's."""
        self.architecture, self.factors = name, factors
        own = {key.removeprefix(f"{name}."): v for key, v in header.keys.values.items() if key.startswith(f"{name}.")}
        self.tensors, self._own = header.tensors, Config(own, f"{header.path}: {name}")
        self.unread = {key for key, value in own.items() if value or value is False} - {*_WITHOUT_EFFECT}
        self.layers = self.size("block_count", most=_MOST_LAYERS) - self.size("nextn_predict_layers", 0, least=0)

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 24) -> int:
        self.unread.discard(key)
        return self._own.size(key, default, least=least, most=most)

    def number(self, key: str, default: float | None = None) -> float:
        self.unread.discard(key)
        return self._own.number(key, default)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._own.values.get(key, default)

    def of_layers(self, key: str) -> list[int]:
        """A key that has one number, or one for each layer."""
        self.unread.discard(key)
        return self._own.items(key, int) or [self._own.size(key)]

    def numbers(self, key: str) -> list[float]:
        self.unread.discard(key)
        return self._own.items(key, float)

    def has(self, ending: str) -> bool:
        """Whether any layer has such a tensor."""
        return any(name.endswith(ending) for name in self.tensors)

    def renamed(self, names: Mapping[str, str]) -> Values:
        return {name: value for name, key in names.items() if (value := self.get(key)) is not None}

    def refuse(self, problem: str) -> UserError:
        return UserError(f"{self._own.where}: {problem}")

    @property
    def head_dim(self) -> int:
        heads = max(1, *self.of_layers("attention.head_count"))
        return self.size("attention.key_length", self.size("embedding_length") // heads)


def rope_settings(keys: Keys) -> Values:
    turned, kind = keys.size("rope.dimension_count", keys.head_dim), keys.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    scaling: Values = {"original_max_position_embeddings": original}
    # Half a dimension more, so that no rounding loses one.
    values: Values = {**scaling, "partial_rotary_factor": min((turned + 0.5) / keys.head_dim, 1)}
    if "rope_freqs.weight" in keys.tensors or "rope_factors_long.weight" in keys.tensors:
        # Llama 3's scaling is stored as a factor for each pair, which is LongRoPE with one list.
        is_one = "rope_freqs.weight" in keys.tensors
        scaling |= {"rope_type": "longrope", "attention_factor": keys.number("rope.scaling.attn_factor", 1)}
        for length in ("short", "long"):
            scaling[f"{length}_factor"] = keys.factors(
                "rope_freqs.weight" if is_one else f"rope_factors_{length}.weight"
            )
    elif kind == "yarn":
        scaling |= {"rope_type": kind, "factor": factor, **keys.renamed(_YARN)}
        if strength := keys.number("rope.scaling.yarn_log_multiplier", 0):
            scaling |= {"mscale": 1, "mscale_all_dim": strength}
        # gpt-oss does not round the bounds of its blend, and its first files have no key that says so.
        scaling.setdefault("truncate", keys.architecture != "gpt-oss")
    else:
        scaling |= {"rope_type": "default"} if kind == "none" or factor == 1 else {"rope_type": kind, "factor": factor}
    return values | {"rope_scaling": scaling}
