"""GPT-2: learned positions, LayerNorm, biases everywhere, and feed-forward layers with no gate."""

from dataclasses import replace

from treadle.backends.operands import Activation, Heads
from treadle.config.json_file import Config
from treadle.model.families import keys, llama
from treadle.model.layers.attention import Attention
from treadle.model.layers.learned_positions import LearnedPositions
from treadle.model.layers.norm import LayerNorm
from treadle.model.parameters import VectorSpec
from treadle.model.rope import no_rope
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

_TANH = Activation("gelu_tanh")
_ACTIVATIONS = {"gelu_new": _TANH, "gelu_pytorch_tanh": _TANH, "gelu": Activation("gelu_erf")}
_SPELLINGS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def gpt2(config: Config) -> Spec:
    config = config.with_defaults(tie_word_embeddings=True, activation_function="gelu_new")
    config = keys.respelt(config, **_SPELLINGS)
    keys.only(config, add_cross_attention=False)
    width, heads, eps = (
        config.size("hidden_size"),
        config.size("num_attention_heads"),
        config.number("layer_norm_epsilon", 1e-5),
    )
    if width % heads:
        raise UserError(f"{config.where}: n_head ({heads}) must divide n_embd ({width})")
    activation = _ACTIVATIONS[config.choice("activation_function", list(_ACTIVATIONS))]
    dim, inner = width // heads, config.size("n_inner", 4 * width)

    def make_layer(_: str, index: int) -> Layer:
        name, scale = f"h.{index}", dim**-0.5 if config.switch("scale_attn_weights", True) else 1.0
        scale /= index + 1 if config.switch("scale_attn_by_inverse_layer_idx", False) else 1
        attention = Attention(
            heads=Heads(heads, heads, dim, scale),
            rope=no_rope(),
            qkv=llama.matrix(f"{name}.attn.c_attn", 3 * width, width, bias=True),
            output=llama.matrix(f"{name}.attn.c_proj", width, width, bias=True),
        )
        mlp = llama.feed_forward(
            config, [f"{name}.mlp"], inner=inner, parts=("c_fc", "c_proj"), gate=activation, bias=True
        )
        first, second = (LayerNorm.named(f"{name}.ln_{i}", width, eps) for i in (1, 2))
        return Layer(mixer_norm=first, mixer=attention, feed_forward_norm=second, feed_forward=mlp)

    spec = llama.decoder(config, make_layer, table="wte")
    positions = LearnedPositions(table=VectorSpec("wpe.weight", (spec.context, width)))
    return replace(spec, prologue=positions, final_norm=LayerNorm.named("ln_f", width, eps))
