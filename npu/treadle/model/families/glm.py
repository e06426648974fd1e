"""GLM-4.5 and its successors: DeepSeek-V3's experts, and plain attention whose RoPE turns half of each head."""

from treadle.config.json_file import Config
from treadle.model.families import deepseek, llama
from treadle.model.layers.attention import Attention
from treadle.model.rope import read_rope
from treadle.model.spec import Spec


def glm4_moe(config: Config) -> Spec:
    config = config.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5, num_key_value_heads=8)

    def attention(name: str, index: int) -> Attention:
        return llama.attention(
            config.with_values(attention_bias=False),
            name,
            qkv_bias=config.switch("attention_bias", False),
            rope=read_rope(config, llama.head_dim(config), partial=True),
            norms=llama.head_norms(config, name) if config.switch("use_qk_norm", False) else None,
        )

    return deepseek.decoder(config, attention)
