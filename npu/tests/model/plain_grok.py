"""Grok-1 in float64, a token and a head at a time, from xAI's description. It shares no code with Treadle."""

import json
import math

import safetensors.torch
import torch


def logits(folder, token_ids, mistake=None):
    """`mistake` names one of the ways in which ports of Grok-1 go wrong."""
    config = json.loads((folder / "config.json").read_text())
    weights = {name: w.double() for name, w in safetensors.torch.load_file(folder / "model.safetensors").items()}
    dim, heads, kv_heads = config["head_dim"], config["num_attention_heads"], config["num_key_value_heads"]
    count = len(token_ids)

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt() * weights[name + ".scale"]

    def linear(x, name):
        return x @ weights[name + ".weight"].T

    def rope(x):
        angles = torch.outer(torch.arange(count).double(), 10000 ** (-torch.arange(0, dim, 2).double() / dim))
        turned = torch.complex(x[:, : dim // 2], x[:, dim // 2 :]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=1)

    def attention(x, name):
        q, k, v = (linear(x, f"{name}.{part}_proj").split(dim, dim=1) for part in "qkv")
        outputs, scale, cap = [], config["attn_output_multiplier"], config["max_attn_value"]
        for head in range(heads):
            shared = head // (heads // kv_heads)
            scores = rope(q[head]) @ rope(k[shared]).T * scale
            scores = scores if mistake == "no_cap" else cap * torch.tanh(scores / cap)
            shares = scores.exp().tril()
            outputs.append(shares / shares.sum(1, keepdim=True) @ v[shared])
        return linear(torch.cat(outputs, dim=1), f"{name}.o_proj") * (scale if mistake == "scale_output" else 1)

    def gelu(x):
        if mistake == "exact_gelu":
            return x / 2 * (1 + torch.erf(x / math.sqrt(2)))
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def experts(token, name):
        shares, chosen = linear(token, f"{name}.gate").softmax(0).topk(config["num_experts_per_tok"])
        total = 0
        for share, index in zip(
            shares / (shares.sum() if mistake == "renormalise" else 1), chosen.tolist(), strict=True
        ):
            expert = f"{name}.experts.{index}"
            inner = gelu(linear(token, f"{expert}.linear")) * linear(token, f"{expert}.linear_v")
            total = total + share * linear(inner, f"{expert}.linear_1")
        return total

    h = weights["model.embed_tokens.weight"][token_ids] * config["embedding_multiplier_scale"]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = h + norm(attention(norm(h, f"{layer}.pre_attn_norm"), f"{layer}.attn"), f"{layer}.post_attn_norm")
        mixed = torch.stack([experts(token, f"{layer}.moe_block") for token in norm(h, f"{layer}.pre_moe_norm")])
        h = h + norm(mixed, f"{layer}.post_moe_norm")
    return linear(norm(h, "model.norm"), "model.embed_tokens") * config["output_multiplier_scale"]
