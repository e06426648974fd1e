"""DeepSeek-V4: hyper-connections, compressed attention, and experts that the first layers choose by token id."""

from dataclasses import replace

from treadle.backends.operands import Activation, Heads
from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.layers.compressed_attention import CompressedAttention, Compressor, RunIndexer
from treadle.model.layers.hyper_connection import HyperConnection, JoinStreams, SplitStreams
from treadle.model.layers.mixture import Mixture
from treadle.model.parameters import Linear, MatrixSpec, VectorSpec
from treadle.model.rope import Rope, rope_of_layer_type, rope_settings
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: keys.SLIDING, 4: _SPARSE, 128: _HEAVY}


def deepseek_v4(config: Config) -> Spec:
    keys.only(config, scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True, n_shared_experts=1)
    keys.only(config, num_key_value_heads=1, attention_bias=False, mlp_bias=False)
    count = config.size("num_hidden_layers")
    if "layer_types" not in config:  # The ratios go on into the MTP layers, which are not read.
        ratios = config.items("compress_ratios", int)[:count]
        config = config.with_values(layer_types=[_BY_RATIO.get(ratio, str(ratio)) for ratio in ratios])

    def make_layer(_: str, index: int) -> Layer:
        name = f"layers.{index}"
        return Layer(
            mixer_norm=llama.norm(config, f"{name}.attn_norm.weight"),
            mixer=_attention(config, f"{name}.attn", index),
            feed_forward_norm=llama.norm(config, f"{name}.ffn_norm.weight"),
            feed_forward=_mixture(config, f"{name}.ffn", index),
            hyper_connections=(_connection(config, f"{name}.hc_attn", 3), _connection(config, f"{name}.hc_ffn", 3)),
            epilogue=JoinStreams(connection=_connection(config, "hc_head", 1)) if index == count - 1 else None,
        )

    spec, split = llama.decoder(config, make_layer, table="embed"), SplitStreams(count=config.size("hc_mult", 4))
    return replace(spec, prologue=split, final_norm=llama.norm(config, "norm.weight"))


def _connection(config: Config, name: str, kinds: int) -> HyperConnection:
    count = config.size("hc_mult", 4, most=8)
    mixes = sum((count, count, count * count)[:kinds])
    return HyperConnection(
        count=count,
        projection=llama.matrix(f"{name}_fn", mixes, count * config.size("hidden_size"), exact=True),
        scales=VectorSpec(f"{name}_scale", (kinds,)),
        biases=VectorSpec(f"{name}_base", (mixes,)),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        eps=config.number("hc_eps", 1e-6),
        iterations=config.size("hc_sinkhorn_iters", 20, most=1000),
    )


def _attention(config: Config, name: str, index: int) -> CompressedAttention:
    kind = keys.layer_type(config, index, list(_BY_RATIO.values()), _SPARSE if index > 1 and index % 2 else _HEAVY)
    hidden, heads, dim = config.size("hidden_size"), config.size("num_attention_heads"), config.size("head_dim")
    rank, groups, narrow = config.size("q_lora_rank"), config.size("o_groups"), config.size("o_lora_rank")
    if heads % groups:
        raise UserError(f"{config.where}: {heads} attention heads cannot make o_groups ({groups}) equal groups")
    rope, indexer = _rope(config, "main" if kind == keys.SLIDING else "compress"), None
    if kind == _SPARSE:
        count, size = config.size("index_n_heads"), config.size("index_head_dim", least=2 * len(rope.frequencies))
        indexer = RunIndexer(
            count=config.size("index_topk"),
            compressor=_compressor(config, f"{name}.indexer.compressor", size, kind),
            query=llama.matrix(f"{name}.indexer.wq_b", count * size, rank),
            head_weights=llama.matrix(f"{name}.indexer.weights_proj", count, hidden, exact=True),
        )
    by_group = Linear(f"{name}.wo_a", (groups * narrow, heads * dim // groups)).split(*[narrow] * groups)
    return CompressedAttention(
        heads=Heads(heads, 1, dim, dim**-0.5, config.size("sliding_window", 128)),
        rope=rope,
        query_compression=(
            llama.matrix(f"{name}.wq_a", rank, hidden),
            llama.norm(config, f"{name}.q_norm.weight", rank),
        ),
        query=llama.matrix(f"{name}.wq_b", heads * dim, rank),
        key=llama.matrix(f"{name}.wkv", dim, hidden),
        key_norm=llama.norm(config, f"{name}.kv_norm.weight", dim),
        sinks=VectorSpec(f"{name}.attn_sink", (heads,)),
        compressor=None if kind == keys.SLIDING else _compressor(config, f"{name}.compressor", dim, kind),
        indexer=indexer,
        group_outputs=MatrixSpec([[part] for part in by_group], role="exact"),
        output=llama.matrix(f"{name}.wo_b", hidden, groups * narrow),
    )


def _compressor(config: Config, name: str, dim: int, kind: str) -> Compressor:
    key, usual, columns = ("compress_rate_csa", 4, 2 * dim) if kind == _SPARSE else ("compress_rate_hca", 128, dim)
    stride = config.size(key, config.section("compress_rates").size(kind, usual))
    both = [Linear(f"{name}.{part}", (columns, config.size("hidden_size"))) for part in ("wkv", "wgate")]
    norm = llama.norm(config, f"{name}.norm.weight", dim)
    return Compressor(projection=MatrixSpec([both]), bias=VectorSpec(f"{name}.ape", (stride, columns)), norm=norm)


def _rope(config: Config, kind: str) -> Rope:
    """Only the layers that compress have YaRN, and it has no gain."""
    dim, theta = config.size("head_dim"), config.number("rope_theta", 1e4)
    config = config.with_defaults(partial_rotary_factor=config.size("qk_rope_head_dim", dim // 8) / dim)
    if not (settings := config.section("rope_parameters").section(kind)).values and kind == "compress":
        settings = rope_settings(config).with_values(rope_theta=config.number("compress_rope_theta", 160000))
        settings = settings.with_defaults(attention_factor=1) if "factor" in settings else settings
    return rope_of_layer_type(config, settings, theta, dim, partial=True)


def _mixture(config: Config, name: str, index: int) -> Mixture:
    swiglu, inner = (
        Activation("swiglu_clamped", config.number("swiglu_limit", 10)),
        config.size("moe_intermediate_size"),
    )
    routed, shared = (
        llama.feed_forward(config, names, inner=inner, parts=experts.MIXTRAL_PARTS, gate=swiglu)
        for names in (experts.names(config, name), [f"{name}.shared_experts"])
    )
    plain = experts.mixture(
        config, f"{name}.gate", routed, normalize=True, scale=config.number("routed_scaling_factor", 1.5)
    )
    mixture = replace(plain, shared=shared, root_scores=True)
    usual = "hash_moe" if index < config.size("num_hash_layers", 3, least=0) else "moe"
    if keys.layer_type(config, index, ["hash_moe", "moe"], usual, "mlp_layer_types") == "moe":
        return replace(mixture, choice_bias=VectorSpec(f"{name}.gate.bias", (plain.router.outputs,)))
    if index == config.size("num_hidden_layers") - 1:
        raise UserError(f"{config.where}: the last layer cannot route by token id; lower num_hash_layers")
    table = VectorSpec(f"{name}.gate.tid2eid", (config.size("vocab_size"), plain.routing.chosen))
    return replace(mixture, token_experts=table)
