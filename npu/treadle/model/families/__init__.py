"""Which family reads which checkpoint."""

import re
from collections.abc import Callable

from treadle.config.json_file import Config
from treadle.model.families import deepseek, gemma, granite, grok, llama, mistral, qwen, qwen3_5
from treadle.model.spec import Spec
from treadle_common.errors import UserError

# By config.json's model_type: how the classes that it names under `architectures` begin, and the family.
_FAMILIES: dict[str, tuple[str, Callable[[Config], Spec]]] = {
    "llama": ("Llama", llama.llama),
    "mistral": ("Mistral", mistral.mistral),
    "ministral": ("Ministral", mistral.mistral),
    "mixtral": ("Mixtral", mistral.mixtral),
    "qwen2": ("Qwen2", qwen.qwen2),
    "qwen3": ("Qwen3", qwen.qwen3),
    "qwen3_moe": ("Qwen3Moe", qwen.qwen3_moe),
    "granitemoe": ("GraniteMoe", granite.granite_moe),
    "deepseek_v3": ("DeepseekV3", deepseek.deepseek_v3),
    "grok-1": ("Grok1", grok.grok_1),
    "gemma3_text": ("Gemma3", gemma.gemma3),
    "gemma3": ("Gemma3", gemma.gemma3),
    "qwen3_5_text": ("Qwen3_5", qwen3_5.qwen3_5),
    "qwen3_5": ("Qwen3_5", qwen3_5.qwen3_5),
}


def _text_model(config: Config) -> Config:
    """Of a multimodal model, which may say at either level that its head is tied."""
    if "text_config" not in config:
        return config
    text = config.section("text_config")
    return text.with_values(tie_word_embeddings=True) if config.switch("tie_word_embeddings", False) else text


def read_spec(config: Config) -> Spec:
    model_type, named = config.text("model_type", ""), config.items("architectures", str)
    for known_type, (stem, family) in _FAMILIES.items():
        # With or without its head. FSDP renames the class that it shards.
        pattern = f"(?i)(FSDP)?{stem}(Text)?(Model)?(ForCausalLM|ForConditionalGeneration)?"
        is_named = any(re.fullmatch(pattern, name) for name in named)
        if (is_named or (model_type and not named)) and model_type.lower() in (known_type, ""):
            return family(_text_model(config))
    raise UserError(
        f"{config.where}: unknown architecture {', '.join(named)} (model_type {model_type!r}); "
        f"Treadle runs {', '.join(_FAMILIES)}"
    )
