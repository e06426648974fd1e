"""SmolLM3: Llama with no RoPE in every few layers."""

from treadle.config.json_file import Config
from treadle.model.families import keys, llama
from treadle.model.rope import no_rope
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError


def smollm3(config: Config) -> Spec:
    config = config.with_defaults(tie_word_embeddings=True, rope_theta=2e6, num_key_value_heads=4)
    turns = config.items("no_rope_layers", int)  # Despite the name, 1 is a layer with RoPE.
    if 0 < len(turns) < config.size("num_hidden_layers"):
        raise UserError(f"{config.where}: no_rope_layers must have a 0 or a 1 for each layer")

    def make_layer(name: str, index: int) -> Layer:
        has_rope = turns[index] if turns else (index + 1) % config.size("no_rope_layer_interval", 4)
        slides = config.switch("use_sliding_window", False) and "sliding_window" in config and not has_rope
        kind = keys.layer_type(config, index, [keys.SLIDING, keys.FULL], keys.SLIDING if slides else keys.FULL)
        window = config.size("sliding_window") if kind == keys.SLIDING else 0
        attention = llama.attention(config, f"{name}.self_attn", window=window, rope=None if has_rope else no_rope())
        mlp = llama.feed_forward(config, [f"{name}.mlp"], bias=config.switch("mlp_bias", False))
        return llama.layer(config, name, attention, mlp)

    return llama.decoder(config, make_layer)
