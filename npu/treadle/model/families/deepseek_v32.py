"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention. In GLM, layers may share one indexer's choice."""

from treadle.backends.operands import Rotary
from treadle.config.json_file import Config
from treadle.model.families import deepseek, keys, llama
from treadle.model.layers.norm import LayerNorm
from treadle.model.layers.sparse_attention import Indexer, SparseAttention
from treadle.model.spec import Spec
from treadle_common.errors import UserError


def deepseek_v32(config: Config) -> Spec:
    config = config.with_defaults(**deepseek.DEFAULTS, index_n_heads=64, indexer_rope_interleave=False)
    return deepseek.decoder(config, lambda name, index: _attention(config, name, index))


def glm_moe_dsa(config: Config) -> Spec:
    own = {"n_group": 1, "topk_group": 1, "index_n_heads": 32, "indexer_rope_interleave": True, "rms_norm_eps": 1e-5}
    return deepseek_v32(config.with_defaults(**own))


def _attention(config: Config, name: str, index: int) -> SparseAttention:
    keys.only(config, mlp_bias=False)
    keys.layer_type(config, index, ["indexed_attention", "deepseek_sparse_attention"], "")
    hidden, rank, heads = config.size("hidden_size"), config.size("q_lora_rank"), config.size("index_n_heads")
    dim = config.size("index_head_dim", 128, least=config.size("qk_rope_head_dim"))
    indexer = Indexer(
        count=config.size("index_topk", 2048),
        rotary=Rotary(dim, interleaved=config.switch("indexer_rope_interleave", False)),
        query=llama.matrix(f"{name}.indexer.wq_b", heads * dim, rank),
        key=llama.matrix(f"{name}.indexer.wk", dim, hidden),
        key_norm=LayerNorm.named(f"{name}.indexer.k_norm", dim, eps=1e-6),
        head_weights=llama.matrix(f"{name}.indexer.weights_proj", heads, hidden, exact=True),
    )
    if not (is_indexed := _has_indexer(config, index)) and not index:
        raise UserError(f"{config.where}: the first layer must have an indexer, since none comes before it")
    return SparseAttention(**vars(deepseek.attention(config, name)), indexer=indexer if is_indexed else None)


def _has_indexer(config: Config, index: int) -> bool:
    if index == config.size("num_hidden_layers"):
        return True  # The MTP layer runs by itself.
    if "indexer_types" not in config and isinstance(pattern := config.values.get("index_topk_pattern"), str | list):
        config = config.with_values(indexer_types=[{"F": "full", "S": "shared"}.get(str(c), c) for c in pattern])
    since = max(index + 1 - config.size("index_skip_topk_offset", 2, least=0), 0)
    usual = "shared" if since % max(config.size("index_topk_freq", 1, least=0), 1) else "full"
    return keys.layer_type(config, index, ["full", "shared"], usual, "indexer_types") == "full"
