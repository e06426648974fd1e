"""BERT and RoBERTa: encoders, whose tokens see both ways, with a LayerNorm after each block."""

from treadle.backends.operands import Activation, Heads
from treadle.config.json_file import Config
from treadle.model.families import keys, llama
from treadle.model.layers.attention import Attention
from treadle.model.layers.learned_positions import LearnedPositions
from treadle.model.layers.norm import LayerNorm
from treadle.model.layers.pooling import Pooling
from treadle.model.layers.token_types import TokenTypes
from treadle.model.parameters import Linear, MatrixSpec, VectorSpec
from treadle.model.rope import no_rope
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

_TANH = Activation("gelu_tanh")
_ACTIVATIONS = {"gelu": Activation("gelu_erf"), "gelu_new": _TANH, "gelu_pytorch_tanh": _TANH}


def bert(config: Config) -> Spec:
    return _encoder(config, 0, "pooler.dense", "classifier")


def roberta(config: Config) -> Spec:
    """Its positions are counted from after the padding token's id."""
    return _encoder(config, config.size("pad_token_id", 1, least=0) + 1, "classifier.dense", "classifier.out_proj")


def _encoder(config: Config, first_position: int, dense: str, output: str) -> Spec:
    config = config.with_defaults(hidden_act="gelu")
    keys.only(config, position_embedding_type="absolute", is_decoder=False, is_causal=False, add_cross_attention=False)
    width, heads, eps = (
        config.size("hidden_size"),
        config.size("num_attention_heads"),
        config.number("layer_norm_eps", 1e-12),
    )
    if width % heads:
        raise UserError(f"{config.where}: num_attention_heads ({heads}) must divide hidden_size ({width})")
    dim, activation = width // heads, _ACTIVATIONS[config.choice("hidden_act", list(_ACTIVATIONS))]

    def layer(name: str) -> Layer:
        qkv = [Linear(f"{name}.attention.self.{part}", (width, width), True) for part in ("query", "key", "value")]
        attention = Attention(
            heads=Heads(heads, heads, dim, dim**-0.5, is_causal=False),
            rope=no_rope(),
            qkv=MatrixSpec([qkv]),
            output=llama.matrix(f"{name}.attention.output.dense", width, width, bias=True),
        )
        mlp = llama.feed_forward(
            config, [name], parts=("intermediate.dense", "output.dense"), gate=activation, bias=True
        )
        first, second = (LayerNorm.named(f"{name}.{at}.LayerNorm", width, eps) for at in ("attention.output", "output"))
        return Layer(mixer_norm=first, mixer=attention, feed_forward_norm=second, feed_forward=mlp, post_norm=True)

    positions = config.size("max_position_embeddings", 512, least=first_position + 1)
    table = VectorSpec("embeddings.position_embeddings.weight", (positions, width), [slice(first_position, positions)])
    words = MatrixSpec([[Linear("embeddings.word_embeddings", (config.size("vocab_size"), width))]], role="embedding")
    return Spec(
        context=table.length,
        head=words,
        embedding=words,
        prologue=TokenTypes(
            table=VectorSpec("embeddings.token_type_embeddings.weight", (config.size("type_vocab_size", 2), width)),
            positions=LearnedPositions(table=table),
            norm=LayerNorm.named("embeddings.LayerNorm", width, eps),
        ),
        layers=[layer(f"encoder.layer.{index}") for index in range(config.size("num_hidden_layers", most=1024))],
        final_norm=None,
        pooling=Pooling(classifier=_classifier(config, dense, output)),
    )


def _classifier(config: Config, dense: str, output: str) -> tuple[MatrixSpec, MatrixSpec] | None:
    if not any(name.endswith("ForSequenceClassification") for name in config.items("architectures", str)):
        return None
    if (labels := config.size("num_labels", len(config.section("id2label").values) or 2)) != 1:
        raise UserError(f"{config.where}: a reranker has one label, and this classifier has {labels} (num_labels)")
    width = config.size("hidden_size")
    return llama.matrix(dense, width, width, True, exact=True), llama.matrix(output, 1, width, True, exact=True)
