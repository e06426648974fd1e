"""Which family reads which checkpoint."""

import difflib
import re
from collections.abc import Callable

from treadle.config.json_file import Config
from treadle.config.pooling import ENCODER_TYPES
from treadle.model.families import (
    bert,
    deepseek,
    deepseek_v4,
    deepseek_v32,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    grok,
    hunyuan,
    kimi_linear,
    lfm,
    llama,
    longcat,
    minimax,
    mistral,
    nemotron,
    phi,
    qwen,
    qwen3_5,
    smollm,
    step,
)
from treadle.model.spec import Spec
from treadle_common.errors import UserError

# By config.json's model_type: how the classes that it names under `architectures` begin, and the family.
_FAMILIES: dict[str, tuple[str, Callable[[Config], Spec]]] = {
    "bert": ("Bert", bert.bert),
    "deepseek_v3": ("DeepseekV3", deepseek.deepseek_v3),
    "deepseek_v32": ("DeepseekV32", deepseek_v32.deepseek_v32),
    "deepseek_v4": ("DeepseekV4", deepseek_v4.deepseek_v4),
    "gemma2": ("Gemma2", gemma.gemma2),
    "gemma3": ("Gemma3", gemma.gemma3),
    "gemma3_text": ("Gemma3", gemma.gemma3),
    "gemma4": ("Gemma4", gemma4.gemma4),
    "gemma4_text": ("Gemma4", gemma4.gemma4),
    "glm4_moe": ("Glm4Moe", glm.glm4_moe),
    "glm_moe_dsa": ("GlmMoeDsa", deepseek_v32.glm_moe_dsa),
    "gpt2": ("GPT2(LMHead)?", gpt2.gpt2),
    "gpt_oss": ("GptOss", gpt_oss.gpt_oss),
    "granite": ("Granite", granite.granite),
    "granitemoe": ("GraniteMoe", granite.granite_moe),
    "granitemoehybrid": ("GraniteMoeHybrid", granite.granite_hybrid),
    "grok-1": ("Grok1", grok.grok_1),
    "hy_v3": ("HYV3", hunyuan.hy_v3),
    "kimi_k2": ("DeepseekV3", deepseek.deepseek_v3),
    "kimi_linear": ("KimiLinear", kimi_linear.kimi_linear),
    "lfm2": ("Lfm2", lfm.lfm2),
    "llama": ("Llama", llama.llama),
    "longcat_flash": ("LongcatFlash", longcat.longcat_flash),
    "minimax_m2": ("MiniMaxM2", minimax.minimax_m2),
    "ministral": ("Ministral", mistral.mistral),
    "ministral3": ("Ministral3", mistral.ministral3),
    "mistral": ("Mistral", mistral.mistral),
    "mistral3": ("Mistral3", mistral.mistral3),
    "mixtral": ("Mixtral", mistral.mixtral),
    "nemotron_h": ("NemotronH", nemotron.nemotron_h),
    "phi3": ("Phi3", phi.phi3),
    "qwen2": ("Qwen2", qwen.qwen2),
    "qwen3": ("Qwen3", qwen.qwen3),
    "qwen3_5": ("Qwen3_5", qwen3_5.qwen3_5),
    "qwen3_5_moe": ("Qwen3_5Moe", qwen3_5.qwen3_5_moe),
    "qwen3_5_moe_text": ("Qwen3_5Moe", qwen3_5.qwen3_5_moe),
    "qwen3_5_text": ("Qwen3_5", qwen3_5.qwen3_5),
    "qwen3_moe": ("Qwen3Moe", qwen.qwen3_moe),
    "qwen3_next": ("Qwen3Next", qwen3_5.qwen3_next),
    "roberta": ("Roberta", bert.roberta),
    "smollm3": ("SmolLM3", smollm.smollm3),
    "step3p5": ("Step3p[57]", step.step3),
    "step3p7": ("Step3p7", step.step3),
    "xlm-roberta": ("XLMRoberta", bert.roberta),
}
_ENCODER_HEADS = "ForMaskedLM|ForPreTraining|ForSequenceClassification"


def _text_model(config: Config) -> Config:
    """Of a multimodal model, which may say at either level that its head is tied."""
    if "text_config" not in config:
        return config
    text = config.section("text_config")
    return text.with_values(tie_word_embeddings=True) if config.switch("tie_word_embeddings", False) else text


def model_type(config: Config) -> str:
    """The known one that config.json names, by that key or by its architectures."""
    stated, named = config.text("model_type", ""), config.items("architectures", str)
    for known, (stem, _) in _FAMILIES.items():
        # With or without its head. FSDP renames the class that it shards.
        heads = _ENCODER_HEADS if known in ENCODER_TYPES else "ForCausalLM|ForConditionalGeneration"
        pattern = f"(?i)(FSDP)?{stem}(Text)?(Model)?({heads})?"
        is_named = any(re.fullmatch(pattern, name) for name in named)
        if (is_named or (stated and not named)) and stated.lower() in (known, ""):
            return known
    sought = stated or re.sub("(For[A-Z]|Model).*", "", "".join(named[:1]))
    *others, last = difflib.get_close_matches(sought.lower(), _FAMILIES, n=3, cutoff=0)
    cure = f"the nearest model types that Treadle runs are {', '.join(others)} and {last}"
    if stated.lower() in _FAMILIES:
        role = "an embedding model or a reranker" if stated.lower() in ENCODER_TYPES else "a language model"
        cure = f"Treadle runs that type only as {role}"
    raise UserError(f"{config.where}: unknown architecture {', '.join(named)} (model_type {stated!r}); {cure}")


def read_spec(config: Config) -> Spec:
    return _FAMILIES[model_type(config)][1](_text_model(config))
