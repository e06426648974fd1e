"""Llama, and the parts of its config and tensor names that other families share."""

from collections.abc import Callable, Sequence

from treadle.backends.operands import Activation, Gate, Heads
from treadle.config.json_file import Config
from treadle.model.families import keys
from treadle.model.layers.attention import Attention
from treadle.model.layers.dense import Dense
from treadle.model.layers.kind import FeedForward, Mixer
from treadle.model.parameters import Linear, MatrixSpec, NormSpec
from treadle.model.rope import Rope, reach, read_rope
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

_MOST_LAYERS = 1024


def llama(config: Config) -> Spec:
    def make_layer(name: str, index: int) -> Layer:
        mlp = feed_forward(config, [f"{name}.mlp"], bias=config.switch("mlp_bias", False))
        return layer(config, name, attention(config, f"{name}.self_attn"), mlp)

    return decoder(config, make_layer)


def decoder(
    config: Config,
    make_layer: Callable[[str, int], Layer],
    *,
    logit_scale: float = 1.0,
    offset: float = 0.0,
    table: str = "model.embed_tokens",
) -> Spec:
    """`offset` is that of a family whose norms store their weights less one, here and below."""
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise UserError(f"{config.where}: unknown hidden_act {activation!r}; Treadle has silu")
    if not config.switch("is_causal", True):
        config.object_to("is_causal is false, and Treadle's attention looks only backwards")
    layers = [make_layer(f"model.layers.{i}", i) for i in range(config.size("num_hidden_layers", most=_MOST_LAYERS))]
    mixers = (each.mixer for each in layers)
    for index, (stated, mixer) in enumerate(zip(keys.layer_types(config), mixers, strict=False)):
        if isinstance(mixer, Attention) and stated != (actual := keys.SLIDING if mixer.heads.window else keys.FULL):
            config.object_to(f"layer_types has {stated} for layer {index}, and the other keys {actual}")
    embedding = Linear(table, (config.size("vocab_size"), config.size("hidden_size")))
    head = embedding if config.switch("tie_word_embeddings", False) else Linear("lm_head", embedding.shape)
    return Spec(
        context=reach(config),
        head=MatrixSpec([[head]], scale=logit_scale, role="head"),
        embedding=MatrixSpec([[embedding]], role="embedding"),
        layers=layers,
        final_norm=norm(config, "model.norm.weight", offset=offset),
    )


def layer(config: Config, name: str, mixer: Mixer, mlp: FeedForward, offset: float = 0.0) -> Layer:
    return Layer(
        mixer_norm=norm(config, f"{name}.input_layernorm.weight", offset=offset),
        mixer=mixer,
        feed_forward_norm=norm(config, f"{name}.post_attention_layernorm.weight", offset=offset),
        feed_forward=mlp,
    )


def norm(config: Config, name: str, size: int = 0, offset: float = 0.0) -> NormSpec:
    return NormSpec(name, (size or config.size("hidden_size"),), eps=config.number("rms_norm_eps", 1e-6), offset=offset)


def head_norms(config: Config, name: str, offset: float = 0.0) -> tuple[NormSpec, NormSpec]:
    query, key = (norm(config, f"{name}.{part}_norm.weight", head_dim(config), offset) for part in "qk")
    return query, key


def head_dim(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"), most=1 << 16)


def attention(
    config: Config,
    name: str,
    *,
    qkv_bias: bool = False,
    output: str = "o_proj",
    score_scale: float | None = None,
    output_scale: float = 1.0,
    window: int = 0,
    soft_cap: float = 0.0,
    rope: Rope | None = None,
    norms: tuple[NormSpec, NormSpec] | None = None,
) -> Attention:
    hidden, queries, dim = config.size("hidden_size"), config.size("num_attention_heads"), head_dim(config)
    kv, bias = config.size("num_key_value_heads", queries), config.switch("attention_bias", False)
    if queries % kv:
        raise UserError(f"{config.where}: {queries} attention heads cannot share {kv} key-value heads evenly")
    counts = {"q_proj": queries, "k_proj": kv, "v_proj": kv}
    return Attention(
        heads=Heads(queries, kv, dim, dim**-0.5 if score_scale is None else score_scale, window, soft_cap),
        rope=rope or read_rope(config, dim),
        head_norms=norms,
        qkv=MatrixSpec([[Linear(f"{name}.{part}", (n * dim, hidden), bias or qkv_bias) for part, n in counts.items()]]),
        output=MatrixSpec([[Linear(f"{name}.{output}", (hidden, queries * dim), bias)]], scale=output_scale),
    )


def feed_forward(
    config: Config,
    names: Sequence[str],
    *,
    inner: int = 0,
    parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    gate: Gate | Activation = "silu",
    bias: bool = False,
    scale: float = 1.0,
) -> Dense:
    """One feed-forward network, or one for each expert in `names`. The last of `parts` leads down."""
    hidden, inner = config.size("hidden_size"), inner or config.size("intermediate_size")
    up = [[Linear(f"{name}.{part}", (inner, hidden), bias) for part in parts[:-1]] for name in names]
    down = MatrixSpec([[Linear(f"{name}.{parts[-1]}", (hidden, inner), bias)] for name in names], scale=scale)
    if isinstance(gate, Activation):
        return Dense(up=MatrixSpec(up), activation=gate, down=down)
    return Dense(up=MatrixSpec(up, gate), down=down)


def fused_feed_forward(config: Config, up: str, down: str, inner: int, scale: float = 1.0) -> Dense:
    """With the gate and the up projection in one tensor."""
    hidden = config.size("hidden_size")
    halves = Linear(up, (2 * inner, hidden)).split(inner, inner)
    return Dense(up=MatrixSpec([halves], "silu"), down=matrix(down, hidden, inner, scale=scale))


def matrix(
    name: str, outputs: int, inputs: int, bias: bool = False, *, scale: float = 1.0, exact: bool = False
) -> MatrixSpec:
    return MatrixSpec([[Linear(name, (outputs, inputs), bias)]], scale=scale, role="exact" if exact else "layers")
