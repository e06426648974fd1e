"""What torch_npu's documentation says that its operators compute, and what they refuse, in plain torch.

Arguments arrive under the real schema's names and with its defaults. One that is not named here must keep its default.
"""

import itertools

import torch
from torch.nn import functional

HALF = (torch.float16, torch.bfloat16)
MOST_PACKED_TOKENS = 1_000_000
_DTYPES = {None: torch.int8, 5: torch.float16, 15: torch.bfloat16}


def npu_rms_norm(self, gamma, epsilon):
    assert 2 <= self.dim() <= 8
    assert (gamma.dtype, gamma.shape) == (self.dtype, self.shape[-1:])
    inverse = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * inverse * gamma).to(self.dtype), inverse


def npu_rotary_mul(self, r1, r2):
    batch, tokens, heads, dim = self.shape
    assert max(batch, heads) < 1000
    assert dim < 896
    for angles in (r1, r2):
        assert (angles.shape, angles.dtype) == ((1, tokens, 1, dim), self.dtype)
        assert angles.abs().max() <= 1
    first, second = self.float().chunk(2, -1)
    return (r1 * self.float() + r2 * torch.cat([-second, first], -1)).to(self.dtype)


def npu_swiglu(self):
    gate, up = self.float().chunk(2, -1)
    return (gate * gate.sigmoid() * up).to(self.dtype)


def npu_scatter_nd_update_(self, indices, updates):
    assert indices.shape[1:] == (1,)
    assert 0 <= indices.min() <= indices.max() < len(self)
    assert (updates.dtype, updates.shape) == (self.dtype, (len(indices), *self.shape[1:]))
    self[indices[:, 0]] = updates
    return self


def npu_prefetch(self, dependency, max_size, offset):
    assert max_size > 0
    assert 0 <= offset < self.nbytes


def npu_format_cast(self, acl_format):
    assert acl_format == 29
    assert self.is_contiguous()
    assert 1 not in self.shape[-2:], "no product takes a vector in NZ"
    tiled = self.clone()
    tiled.untyped_storage().is_nz = True
    return tiled


def is_nz(tensor):
    return hasattr(tensor.untyped_storage(), "is_nz")


def npu_dynamic_quant(input):
    assert input.dtype in HALF
    assert input.dim() >= 2
    scale = input.float().abs().amax(-1) / 127
    return (input / scale[..., None]).nan_to_num().round().to(torch.int8), scale


def npu_weight_quant_batchmatmul(x, weight, antiquant_scale):
    assert x.dtype in HALF
    assert (x.dim(), weight.dtype) == (2, torch.int8)
    assert (antiquant_scale.dtype, antiquant_scale.shape) == (x.dtype, weight.shape[1:])
    assert max(weight.shape) <= 65535
    assert not is_nz(weight)
    return (x.float() @ (weight * antiquant_scale.float())).to(x.dtype)


def npu_quant_matmul(x1, x2, scale, pertoken_scale, output_dtype):
    assert (x1.dtype, x2.dtype, pertoken_scale.dtype) == (torch.int8, torch.int8, torch.float32)
    assert scale.dtype == torch.float32 or scale.dtype == _DTYPES[output_dtype] == torch.bfloat16
    assert max(x2.shape) <= 65535
    return (x1.float() @ x2.float() * scale * pertoken_scale[:, None]).to(_DTYPES[output_dtype])


def npu_grouped_matmul(
    x,
    weight,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
):
    (x,), (weight,) = x, weight
    assert (group_type, group_list.dtype, weight.dim()) == (0, torch.int64, 3)
    assert split_item in (2, 3)
    assert group_list_type < len(group_list) == len(weight) <= 1024
    assert max(weight.shape[1:]) < 65536
    if is_nz(weight):
        assert weight.shape[1] % 16 == weight.shape[2] % (32 if weight.dtype == torch.int8 else 16) == 0, "NZ tiles"
    counts = group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))
    dtype, rows, matrices = x.dtype, x.float(), weight.float()
    if scale:
        dtype = _DTYPES[output_dtype]
        assert (x.dtype, weight.dtype) == (torch.int8, torch.int8)
        assert (scale[0].dtype, dtype) in ((torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16))
        rows, matrices = rows * per_token_scale[0][:, None], matrices * scale[0][:, None]
    elif antiquant_scale:
        assert (weight.dtype, antiquant_scale[0].dtype, antiquant_offset[0].dtype) == (torch.int8, dtype, dtype)
        matrices = (matrices + antiquant_offset[0][:, None]) * antiquant_scale[0][:, None]
    else:
        assert weight.dtype == dtype
    products = [part @ matrix for part, matrix in zip(rows.split(counts.tolist()), matrices, strict=True)]
    return [torch.cat(products).to(dtype)]


def npu_moe_gating_top_k_softmax(x, k):
    assert 0 < k <= min(1024, x.shape[1])
    weights, experts = x.softmax(-1).topk(k)  # Not renormalised.
    return weights, experts.int(), torch.arange(weights.numel(), dtype=torch.int32).view(k, -1).T.contiguous()


def npu_moe_gating_top_k(x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor, eps):
    size = x.shape[1] // group_count
    assert size > 2
    assert -(-size // 32) * 32 * group_count <= 2048
    assert k <= size * k_group
    assert bias is None or bias.dtype == x.dtype
    scores = x.sigmoid() if norm_type == 1 else x.softmax(-1)
    chosen = []
    for merits in (scores if bias is None else scores + bias).tolist():
        groups = [range(first, first + size) for first in range(0, len(merits), size)]
        totals = {group: sum(sorted(merits[e] for e in group)[-1 - group_select_mode :]) for group in groups}
        open_experts = itertools.chain(*sorted(groups, key=totals.get)[-k_group:])
        chosen.append(sorted(open_experts, key=merits.__getitem__, reverse=True)[:k])
    experts = torch.tensor(chosen)
    weights = scores.gather(1, experts)
    return weights / (weights.sum(1, keepdim=True) + eps) * routed_scaling_factor, experts.int(), scores.float()


def npu_moe_init_routing_v2(
    x, expert_idx, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    assert (expert_idx.dtype, expert_tokens_num_type, expert_tokens_num_flag) == (torch.int32, 1, True)
    assert list(active_expert_range) == [0, expert_num]
    assert active_num in (-1, 0, expert_idx.numel())
    assert 0 <= expert_idx.min() <= expert_idx.max() < expert_num
    order = expert_idx.flatten().argsort(stable=True)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    return x[order // expert_idx.shape[1]], order.argsort().int(), counts, torch.full(order.shape, torch.nan)


def npu_moe_finalize_routing(expanded_permuted_rows, skip1, scales, expanded_src_to_dst_row, drop_pad_mode):
    rows, (tokens, chosen) = expanded_permuted_rows, scales.shape
    assert (scales.dtype, expanded_src_to_dst_row.dtype) == (rows.dtype, torch.int32)
    assert skip1 is None or skip1.dtype == rows.dtype
    places = {0: expanded_src_to_dst_row.view(chosen, tokens).T, 2: expanded_src_to_dst_row.view(tokens, chosen)}
    total = (rows[places[drop_pad_mode].long()].float() * scales[..., None]).sum(1)
    return (total if skip1 is None else total + skip1).to(rows.dtype)


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    query_rope,
    key_rope,
    atten_mask,
    actual_seq_qlen,
    actual_seq_kvlen,
    block_table,
    num_query_heads,
    num_key_value_heads,
    softmax_scale,
    pre_tokens,
    next_tokens,
    input_layout,
    sparse_mode,
    block_size,
):
    dim, kv_heads = query.shape[-1], num_key_value_heads or num_query_heads
    for tensor in (query, key, value, query_rope, key_rope):
        assert tensor is None or (tensor.is_contiguous() and tensor.dtype == query.dtype and tensor.dtype in HALF)
    assert (dim % 16, num_query_heads % kv_heads, query.shape[-2]) == (0, 0, num_query_heads)
    assert dim <= 512
    assert num_query_heads <= 256
    assert (input_layout, query.dim()) in (("TND", 3), ("BSND", 4))
    is_latent = query_rope is not None
    if is_latent:
        assert (dim, query_rope.shape[-1], kv_heads, block_table is None) == (512, 64, 1, False)
        assert num_query_heads in (1, 2, 4, 8, 16, 32, 64, 128)
        assert key.data_ptr() == value.data_ptr()
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    else:
        assert num_query_heads <= 64 * kv_heads
        assert num_query_heads * dim < 65535
        assert input_layout != "TND" or (query.dtype, dim) == (torch.bfloat16, 128), "TND heads"
        assert input_layout != "TND" or len(key) <= MOST_PACKED_TOKENS
    queries = query.tensor_split(actual_seq_qlen[:-1]) if input_layout == "TND" else query.unbind()
    longest = max(map(len, queries))
    assert len(queries) <= 4096
    assert input_layout != "TND" or actual_seq_qlen[-1] == len(query)
    if block_table is not None:
        _check_paging(key, block_table, block_size, actual_seq_kvlen, longest, is_latent)
        assert len(block_table) == len(queries)
        keys, values = (_gather(cache, block_table, actual_seq_kvlen, kv_heads) for cache in (key, value))
    elif input_layout == "TND":
        assert actual_seq_kvlen[-1] == len(key)
        keys, values = key.tensor_split(actual_seq_kvlen[:-1]), value.tensor_split(actual_seq_kvlen[:-1])
    else:
        keys, values = key.unbind(), value.unbind()
    if is_latent:
        assert (sparse_mode, atten_mask is None) == ((0, True) if longest == 1 else (3, False))
    elif longest == 1:
        sparse_mode = 0  # It is ignored, and so is the band.
    if sparse_mode:
        assert atten_mask.shape == (2048, 2048)
        assert atten_mask[[0, 0, 1, 2047], [0, 1, 0, 2047]].tolist() == [False, True, False, False]
    elif atten_mask is not None:
        assert atten_mask.shape[:3] == (len(queries), 1, longest)
        assert atten_mask.shape[3] >= block_table.shape[1] * block_size
    results = []
    for request, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        hidden = {0: age != age, 3: age < 0, 4: (age > pre_tokens) | (age < -next_tokens)}[sparse_mode]
        if not sparse_mode and atten_mask is not None:
            hidden = atten_mask[request, 0, :, : len(k)]
        q, k, v = (tensor.float().transpose(0, 1) for tensor in (q, k, v))
        result = functional.scaled_dot_product_attention(q, k, v, ~hidden, scale=softmax_scale, enable_gqa=True)
        results.append(result.transpose(0, 1))
    return torch.cat(results).view(*query.shape[:-1], dim).to(query.dtype), torch.empty(0)


def _check_paging(cache, table, block_size, lengths, longest, is_latent):
    assert (table.dtype, cache.dim(), cache.shape[1]) == (torch.int32, 3, block_size)
    if is_latent:
        assert block_size in (16, 128)
        assert longest <= 16
    else:
        assert block_size % (16 if longest == 1 else 128) == 0
    assert cache.shape[2] <= 65535
    assert cache.numel() < 2**31
    assert max(lengths) <= 262144
    blocks = [-(-int(length) // block_size) for length in lengths]
    assert max(blocks) <= table.shape[1]
    assert sum(blocks) <= len(cache)
    assert 0 <= table.min() <= table.max() < len(cache)


def _gather(cache, table, lengths, kv_heads):
    """With paging, each request's length is its own, and not a running total."""
    contexts = zip(table.long(), lengths, strict=True)
    return [cache[blocks].flatten(0, 1)[:length].unflatten(1, (kv_heads, -1)) for blocks, length in contexts]
