"""Small random checkpoints with awkward sizes, written without transformers so that tests start quickly."""

import collections
import json
import random
import re
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import yaml

from treadle.config.json_file import Config
from treadle.model.families import read_spec
from treadle.model.parameters import NormSpec, VectorSpec

VOCABULARY = 301
CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}<assistant>"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": 256,
}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def write_tokenizer(folder):
    """One token for each byte, so that most characters span several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": CHAT_TEMPLATE}))


def _family(architecture, model_type, **settings):
    return {"architectures": [architecture + "ForCausalLM"], "model_type": model_type, **settings}


_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 37}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {},
    "mistral": _family("Mistral", "mistral", sliding_window=37),
    "mixtral": _family("Mixtral", "mixtral", num_local_experts=5, **_EXPERTS),
    "qwen2": _family("Qwen2", "qwen2", use_sliding_window=True, sliding_window=21, max_window_layers=1),
    "qwen3": _family("Qwen3", "qwen3", tie_word_embeddings=True),
    "qwen3_moe": _family(
        "Qwen3Moe", "qwen3_moe", num_experts=7, moe_intermediate_size=19, mlp_only_layers=[0], **_EXPERTS
    ),
    "granitemoe": _family(
        "GraniteMoe",
        "granitemoe",
        num_local_experts=5,
        head_dim=None,
        hidden_size=84,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        attention_multiplier=0.15,
        logits_scaling=2.0,
        **_EXPERTS,
    ),
    "deepseek_v3": _family(
        "DeepseekV3",
        "deepseek_v3",
        num_key_value_heads=6,
        head_dim=None,
        q_lora_rank=29,
        kv_lora_rank=35,
        qk_nope_head_dim=11,
        qk_rope_head_dim=6,
        v_head_dim=9,
        first_k_dense_replace=1,
        n_routed_experts=12,
        n_group=4,
        topk_group=2,
        num_experts_per_tok=3,
        n_shared_experts=2,
        moe_intermediate_size=19,
        rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "grok-1": _family(
        "Grok1Model",
        "grok-1",
        num_experts=4,
        tie_word_embeddings=True,
        attn_output_multiplier=0.4,
        max_attn_value=3.0,
        embedding_multiplier_scale=8.0,
        output_multiplier_scale=0.6,
        **_EXPERTS,
    ),
    "gemma3_text": _family(
        "Gemma3",
        "gemma3_text",
        num_hidden_layers=3,
        sliding_window=21,
        sliding_window_pattern=2,
        query_pre_attn_scalar=27,
        rope_theta=5000.0,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
        tie_word_embeddings=True,
    ),
    "qwen3_5_text": _family(
        "Qwen3_5",
        "qwen3_5_text",
        num_hidden_layers=3,
        full_attention_interval=2,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=75,
        linear_value_head_dim=35,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.3},
    ),
}
# CI gives each of these only its quickest cases.
MORE_FAMILIES = {
    name: _family(settings.pop("class", ""), name) | settings
    for name, settings in yaml.safe_load(Path(__file__).with_name("families.yaml").read_text()).items()
}
ALL_FAMILIES = FAMILIES | MORE_FAMILIES


def few_words(tensors):
    """An `edit`. With three likely tokens, even random guesses are sometimes right."""
    tensors["lm_head.weight"][3:] *= 0.05


def write_model(folder, family="llama", *, shards=1, dtype=torch.float32, edit=lambda tensors: None, **overrides):
    """`edit` may change the dict of tensors before it is saved.

    The names and shapes come from Treadle's own families. The oracles load the result strictly, which checks them.
    """
    config = {
        key: value for key, value in (CONFIG | ALL_FAMILIES[family] | overrides).items() if value or key != "head_dim"
    }
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    spec = read_spec(Config(config, "tiny"))
    offsets = {each.name: each.offset for each in spec.weights() if isinstance(each, NormSpec)}
    for name, shape in _shapes(spec).items():
        values = torch.randn(shape, generator=generator)
        values = 1 - offsets[name] + values / 4 if name in offsets else 1.2 * values / shape[-1] ** 0.5
        # Decays slow enough for a wrong state to show many tokens later.
        values = 3 * values - 3 if name.endswith("A_log") else values
        tensors[name] = (1 + values / 8 if name.endswith(("layer_scalar", "per_expert_scale")) else values).to(dtype)
        if name.endswith("tid2eid"):
            tensors[name] = torch.rand(shape[0], config["n_routed_experts"], generator=generator).topk(shape[1]).indices
    tensors = {name: tensor.contiguous() for name, tensor in _as_published(tensors, family).items()}
    edit(tensors)
    folder.mkdir(exist_ok=True, parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    files = ["model.safetensors"] if shards == 1 else [f"model-{i}-of-{shards}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        held = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        safetensors.torch.save_file(held, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def _as_published(tensors, family):
    """Some families are published with transposed matrices, or with a layer's experts in a few tensors."""
    if family == "gpt2":
        return {name: tensor.T if ".c_" in name and tensor.dim() == 2 else tensor for name, tensor in tensors.items()}
    if family == "deepseek_v4":
        return {name.replace("_fn.weight", "_fn").replace("lm_head", "head"): each for name, each in tensors.items()}
    if family not in ("gpt_oss", "gemma4_text", "step3p5"):
        return tensors
    experts = collections.defaultdict(list)
    for name in list(tensors):
        if match := re.fullmatch(r"(.+\.experts)\.\d+\.(\w+)\.(\w+)", name):
            experts[match.groups()].append(tensors.pop(name))
    for (block, part, kind), each in experts.items():
        stack = torch.stack(each)
        if family == "step3p5":
            tensors[f"{block.removesuffix('mlp.experts')}moe.{part}.weight"] = stack
        elif part != "up_proj":
            if part == "gate_proj":
                both = [stack, torch.stack(experts[block, "up_proj", kind])]
                part, stack = "gate_up_proj", torch.stack(both, 2 if family == "gpt_oss" else 1).flatten(1, 2)
            is_transposed = family == "gpt_oss" and kind == "weight"
            tensors[f"{block}.{part}" + "_bias" * (kind == "bias")] = stack.mT if is_transposed else stack
    return tensors


def _shapes(spec):
    shapes = {f"{spec.embedding.first.name}.weight": spec.embedding.first.shape}
    weights = list(spec.weights())
    for mixer in (layer.mixer for layer in spec.all_layers if layer.mixer):
        # The order of drawing decides every value. A mixer's output is drawn after its other matrices.
        last = [each for each in mixer.weights() if not isinstance(each, VectorSpec)][-1]
        weights.remove(mixer.output)
        weights.insert(weights.index(last) + 1, mixer.output)
    for weight in weights:
        if isinstance(weight, VectorSpec):
            shapes[weight.name] = weight.shape
            continue
        for linear in (part.linear for parts in weight.stack for part in parts):
            shapes[f"{linear.name}.weight"] = linear.shape
            shapes |= {f"{linear.name}.bias": linear.shape[:1]} if linear.bias else {}
    return shapes
