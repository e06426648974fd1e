"""Small GGUF files from the gguf package's writer, each with the float32 checkpoint that it stands for."""

import gguf
import numpy as np
import tokenizers
import torch

from npu.tests import tiny

Type = gguf.GGMLQuantizationType
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
# The package cannot round to these, so they get random bytes. Where their float16 scales lie, and a size for them.
_SCALES = {
    "Q2_K": ([80, 82], 4e-3),
    "Q4_K": ([0, 2], 2e-4),
    "Q5_K": ([0, 2], 1e-4),
    "Q6_K": ([208], 5e-5),
    "IQ4_NL": ([0], 1e-3),
    "IQ4_XS": ([0], 5e-5),
}


def quantized(weights, name, seed=0):
    """Rows of bytes, or of floats."""
    if name not in _SCALES:
        return gguf.quants.quantize(weights, Type[name])
    (block, size), (places, scale), random = (
        gguf.GGML_QUANT_SIZES[Type[name]],
        _SCALES[name],
        np.random.default_rng(seed),
    )
    spans = random.integers(256, size=(weights.size // block, size), dtype=np.uint8)
    for at in places:
        spans[:, at : at + 2] = (random.uniform(-1.5, 1.5, (len(spans), 1)) * scale).astype(np.float16).view(np.uint8)
    return spans.reshape(*weights.shape[:-1], -1)


def write(folder, types, *, keys=None, extra=(), split=0, architecture="llama", **sizes):
    """`types` has "" for most matrices, and words of the others' names. Returns the file, or its first part."""
    config = tiny.CONFIG | SIZES | sizes
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, split_max_tensors=split)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<eos>"]
    vocabulary = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 256 + [3],
        "tokenizer.ggml.eos_token_id": 256,
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
    }
    for key, value in (vocabulary | (keys or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])

    def store(tensors):
        for seed, (name, tensor) in enumerate(tensors.items()):
            stored = names.get_name(name, try_suffixes=[".weight"])
            kind = (
                next((types[word] for word in types if word and word in stored), types[""])
                if tensor.dim() > 1
                else "F32"
            )
            data = quantized(tensor.numpy(), kind, seed)
            tensors[name] = torch.from_numpy(gguf.quants.dequantize(data, Type[kind]).copy())
            if "attn_q" in stored or "attn_k" in stored:  # llama.cpp turns neighbouring rows together.
                data = data.reshape(-1, 2, config["head_dim"] // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            writer.add_tensor(stored, data, raw_dtype=Type[kind])

    tiny.write_model(folder / "floats", edit=store, **SIZES | sizes)
    for name in extra:
        writer.add_tensor(name, np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf"))
