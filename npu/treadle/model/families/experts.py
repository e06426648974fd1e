"""The keys and tensor names of mixtures of experts, which families share."""

from dataclasses import replace

from treadle.backends.operands import Routing
from treadle.config.json_file import Config
from treadle.model.families import keys, llama
from treadle.model.layers.dense import Dense
from treadle.model.layers.mixture import Mixture
from treadle.model.parameters import VectorSpec
from treadle_common.errors import UserError

MOST = 4096
MIXTRAL_PARTS = "w1", "w3", "w2"


def names(config: Config, block: str) -> list[str]:
    """Families and versions of transformers each have their own key for how many there are."""
    key = next((key for key in ("n_routed_experts", "num_experts") if key in config), "num_local_experts")
    return [f"{block}.experts.{index}" for index in range(config.size(key, most=MOST))]


def is_sparse(config: Config, index: int) -> bool:
    usual = "dense" if index < config.size("first_k_dense_replace", 1, least=0) else "sparse"
    return keys.layer_type(config, index, ["dense", "sparse"], usual, "mlp_layer_types") == "sparse"


def mixture(
    config: Config, router: str, experts: Dense, *, normalize: bool, scale: float = 1.0, router_bias: bool = False
) -> Mixture:
    count = len(experts.down.stack)
    return Mixture(
        routing=Routing(chosen=config.size("num_experts_per_tok", most=count), normalize=normalize, scale=scale),
        # A router is small, and rounding it would change which experts run.
        router=llama.matrix(router, count, config.size("hidden_size"), router_bias, exact=True),
        experts=experts,
    )


def sigmoid_mixture(config: Config, router: str, experts: Dense, shared: Dense | None, bias: str = "") -> Mixture:
    """DeepSeek-V3's routing, by its keys. `bias` names the one for choosing, if that has not its usual name."""
    normalize, scale = config.switch("norm_topk_prob", True), config.number("routed_scaling_factor", 1)
    plain, count = mixture(config, router, experts, normalize=normalize, scale=scale), len(experts.down.stack)
    groups = config.size("n_group", 1)
    kept = config.size("topk_group", 1, most=groups)
    if count % groups or kept * count // groups < plain.routing.chosen:
        raise UserError(
            f"{config.where}: {count} experts must make n_group ({groups}) equal groups, "
            f"of which topk_group ({kept}) hold num_experts_per_tok ({plain.routing.chosen}) or more"
        )
    return replace(
        plain,
        routing=replace(plain.routing, sigmoid=True, groups=groups, kept_groups=kept),
        choice_bias=VectorSpec(bias or f"{router}.e_score_correction_bias", (count,)),
        shared=shared,
    )


def shared_experts(config: Config, name: str, bias: bool = False) -> Dense | None:
    inner = config.size("moe_intermediate_size") * config.size("n_shared_experts", 1, least=0)
    return llama.feed_forward(config, [name], inner=inner, bias=bias) if inner else None
