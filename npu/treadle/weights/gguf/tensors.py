"""A GGUF file's tensors, under the names and in the order that they had before they were converted."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from treadle.weights.formats import Int8Weight, Kept, Weight
from treadle.weights.formats.blocks import GGUF_FORMATS, dequantize
from treadle.weights.gguf.architectures import ARCHITECTURES, architecture_of, read_config
from treadle.weights.gguf.header import Entry, Header
from treadle.weights.gguf.spellings import Spellings
from treadle.weights.tensors import DTYPES, Tensors, map_bytes
from treadle_common.errors import UserError

_FLOATS = "F32", "BF16", "F16"
_EXPERT = re.compile(r"(\w+\.)?layers\.(?P<layer>\d+)\.(\w+\.)?experts\.(?P<index>\d+)\.(?P<part>\w+)\.(?P<kind>\w+)")
_GRANITE = re.compile(r"model\.layers\.(\d+)\.(block_sparse_moe|shared_mlp)\.(input|output)_linear\.weight")
_PARTS = {"w1": "gate", "w3": "up", "w2": "down", "input": "gate up", "output": "down"}
_PARTS |= {"linear": "gate", "linear_v": "up", "linear_1": "down"}
_PARTS |= {f"{part}_proj": part for part in ("gate", "up", "down")}
_QKVZ = ".in_proj_qkvz.weight"
# What newer files of Qwen3.5 hold one after the other.
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


class GgufTensors(Tensors):
    def __init__(self, header: Header) -> None:
        self.on_read, self._manifest = lambda size: None, None
        self._header, self._claimed, self._counted = header, set[str](), set[tuple[str, int]]()
        self.total_bytes = sum(entry.span.stop - entry.span.start for entry in header.tensors.values())
        self.config = read_config(header, self._factors)
        self._header = replace(header, tensors=dict(self._unjoined(header)))
        self._architecture = ARCHITECTURES[name := architecture_of(header)]
        self._spellings = Spellings(name, self.config.size("num_hidden_layers"))

    def __contains__(self, name: str) -> bool:
        return all(each in self._header.tensors for each in self._stored_names(name))

    def holds(self, linear: str) -> bool:
        return f"{linear}.weight" in self

    def dtype(self, name: str) -> torch.dtype:
        """Of the matrices. Quantised ones count as FP8, which also has to be widened to be used as floats."""
        types = {entry.type for own, entry in self._header.tensors.items() if own.endswith("attn_output.weight")}
        return DTYPES[types.pop()] if len(types) == 1 and types <= {*_FLOATS} else torch.float8_e4m3fn

    def check_all_used(self, names: Iterable[str]) -> None:
        """A tensor that the model has no place for means other arithmetic.

        An MTP layer can be left out, and so can what a layer would need if it did not share another's cache or
        indexer.
        """
        used = self._claimed | {each for name in names for each in self._stored_names(name)}
        layers, sharing = self.config.size("num_hidden_layers"), self.config.size("num_kv_shared_layers", 0, least=0)
        may_share = self._architecture.model_type == "glm_moe_dsa"
        indexing = {name.partition(".indexer.")[0] for name in used}
        for name in self._header.tensors.keys() - used:
            layer = re.match(r"blk\.(\d{1,9})\.(attn_[kv][._])?", name)
            if may_share and ".indexer." in name and name.partition(".indexer.")[0] not in indexing:
                continue
            if not (layer and int(layer[1]) >= layers - sharing * bool(layer[2])):
                model_type = self.config.text("model_type")
                raise UserError(f"{self._header.path} has the tensor {name}, which Treadle's {model_type} does not use")

    def kept(self, linear: str, shape: tuple[int, ...], has_fp8: bool = False) -> Kept:
        types = sorted({entry.type for entry in self._entries_of(f"{linear}.weight", shape)})
        if set(types) <= {*_FLOATS}:
            return Kept(types[0], None)
        is_ordered = self._columns(f"{linear}.weight") is not None
        return Kept(name := " with ".join(types), GGUF_FORMATS.get(name, Int8Weight), order=int(is_ordered))

    def weight(self, linear: str, shape: tuple[int, ...]) -> Weight:
        name = f"{linear}.weight"
        entries = self._entries_of(name, shape)
        format = GGUF_FORMATS.get(entries[0].type)
        if not format or len({entry.type for entry in entries}) > 1 or self._is_split_by_head(name):
            return self.floats(name, shape)
        spans = self._joined(name, [self._bytes(entry) for entry in entries])
        columns = self._columns(name)
        return format(torch.unflatten(spans, -1, (-1, format.stored_bytes)), None if columns is None else columns.int())

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._joined(name, [self._decoded(entry) for entry in self._entries_of(name, shape)]).reshape(shape)
        if (columns := self._columns(name)) is not None:
            tensor = tensor[:, columns.argsort()]
        if name.endswith(".A_log"):
            return tensor.float().neg().log()
        is_shifted = self._architecture.shifts_norms and name.endswith("norm.weight") and ".linear_attn." not in name
        return tensor.float() - 1 if is_shifted else tensor

    def _unjoined(self, header: Header) -> Iterator[tuple[str, Entry]]:
        for name, entry in header.tensors.items():
            match = re.fullmatch(rf"(blk\.\d+)\.({'|'.join(_JOINED)})\.weight", name)
            if not match or len(entry.shape) != 2:
                yield name, entry
                continue
            (rows, width), start, end = entry.shape, entry.span.start, entry.span.stop
            first = rows // 2
            if match[2] == "attn_qkv_gate":
                first = rows - self._value_width
            cut = start + (end - start) // rows * first
            pieces = (first, slice(start, cut)), (rows - first, slice(cut, end))
            for part, (count, span) in zip(_JOINED[match[2]], pieces, strict=True):
                yield f"{match[1]}.{part}.weight", replace(entry, shape=(count, width), span=span)

    def _factors(self, name: str) -> list[float]:
        if name not in self._header.tensors:
            raise UserError(f"{self._header.path} lacks the tensor {name}")
        self._claimed.add(name)
        return self._decoded(self._header.tensors[name]).flatten().tolist()

    def _stored_names(self, name: str) -> list[str]:
        """The converter makes two tensors of Granite's `input_linear`, of `in_proj_qkvz` and of `kv_b_proj`."""
        if match := _GRANITE.fullmatch(name):
            shared = "_shexp" if self.config.size("num_local_experts", least=0) else ""
            ending, parts = "_exps" if match[2] == "block_sparse_moe" else shared, _PARTS[match[3]].split()
            return [f"blk.{match[1]}.ffn_{part}{ending}.weight" for part in parts]
        if name.endswith(_QKVZ):
            return [f"blk.{name.split('.')[2]}.attn_{part}.weight" for part in ("qkv", "gate")]
        if self._is_split_by_head(name):
            return [f"blk.{name.split('.')[2]}.attn_{part}_b.weight" for part in "kv"]
        if expert := _EXPERT.fullmatch(name):
            part = _PARTS[expert["part"]]
            own, joined = (f"blk.{expert['layer']}.ffn_{each}_exps.{expert['kind']}" for each in (part, "gate_up"))
            return [joined if part != "down" and joined in self._header.tensors else own]
        return [self._spellings.stored(name)]

    def _is_split_by_head(self, name: str) -> bool:
        return (
            name.endswith(".kv_b_proj.weight") and f"blk.{name.split('.')[2]}.attn_k_b.weight" in self._header.tensors
        )

    def _entries_of(self, name: str, shape: tuple[int, ...]) -> list[Entry]:
        names = self._stored_names(name)
        if self._is_split_by_head(name):
            heads, plain, value = map(self.config.size, ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
            return [self._entry(names[0], (heads, shape[1], plain)), self._entry(names[1], (heads, value, shape[1]))]
        if name.endswith(_QKVZ):
            gates = self._value_width
            return [self._entry(names[0], (shape[0] - gates, shape[1])), self._entry(names[1], (gates, shape[1]))]
        if len(names) > 1:
            return [self._entry(each, (*shape[:-2], shape[-2] // 2, shape[-1])) for each in names]
        if not (expert := _EXPERT.fullmatch(name)):
            return [self._entry(names[0], shape)]
        count, halves = self.config.size("num_local_experts"), 1 + ("ffn_gate_up_exps" in names[0])
        whole = self._entry(names[0], (count, halves * shape[0], *shape[1:]))
        size = (whole.span.stop - whole.span.start) // (count * halves)
        is_second = halves == 2 and _PARTS[expert["part"]] == "up"
        start = whole.span.start + size * (halves * int(expert["index"]) + is_second)
        return [replace(whole, shape=shape, span=slice(start, start + size))]

    def _entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        """The converter drops dimensions of 1, and gives Mamba's norm one for its groups."""
        if not (entry := self._header.tensors.get(name)):
            raise UserError(f"{self._header.path} lacks the tensor {name}, which its keys call for")
        found = [math.prod(entry.shape)] if name.endswith("ssm_norm.weight") else entry.shape
        if [size for size in found if size > 1] != [size for size in shape if size > 1]:
            raise UserError(f"{entry.path}: {name} has shape {list(entry.shape)}, but its keys imply {list(shape)}")
        return entry

    def _bytes(self, entry: Entry) -> Tensor:
        data = map_bytes(entry.path, entry.span)
        if (place := (entry.path.name, entry.span.start)) not in self._counted:
            self._counted.add(place)
            self.on_read(data.nbytes)
        return (data.clone() if entry.span.start % 4 and entry.type in _FLOATS else data).view(*entry.shape[:-1], -1)

    def _decoded(self, entry: Entry) -> Tensor:
        if entry.type in _FLOATS:
            return self._bytes(entry).view(DTYPES[entry.type])
        if entry.type == "I32":  # A table of experts' numbers.
            return self._bytes(entry).clone().view(torch.int32).float()
        try:
            return dequantize(self._bytes(entry), entry.type)
        except NotImplementedError as error:
            raise UserError(f"{entry.path} has {entry.type} weights, which the gguf package cannot read") from error

    def _joined(self, name: str, parts: list[Tensor]) -> Tensor:
        if self._is_split_by_head(name):
            parts[0] = parts[0].mT
        whole = torch.cat(parts, -2) if len(parts) > 1 else parts[0]
        rows = self._rows(name, len(whole))
        return whole if rows is None else whole.index_select(0, rows.argsort())

    def _rows(self, name: str, count: int) -> Tensor | None:
        """Where each stored row came from, if the converter moved them."""
        if self._architecture.pairs_rope and re.search(r"\.[qk]_proj\.", name):
            return torch.arange(count, device="cpu").view(-1, 2, self.config.size("head_dim") // 2).mT.flatten()
        if name.endswith(_QKVZ):  # Each key head had its own stretch of queries, keys, values and gates.
            heads, key_dim = self.config.size("linear_num_key_heads"), self.config.size("linear_key_head_dim")
            sizes = [key_dim] * 2 + [self._value_width // heads] * 2
            return torch.cat(
                [each.flatten() for each in torch.arange(count, device="cpu").view(heads, -1).split(sizes, 1)]
            )
        if not self._architecture.tiles_heads:
            return None
        if re.search(r"linear_attn\.(in_proj_[zab]\.|A_log|dt_bias)", name):
            return self._value_heads(count)
        if re.search(r"linear_attn\.(in_proj_qkv|conv1d)", name):
            first = 2 * self.config.size("linear_num_key_heads") * self.config.size("linear_key_head_dim")
            return torch.cat([torch.arange(first, device="cpu"), first + self._value_heads(count - first)])
        return None

    def _columns(self, name: str) -> Tensor | None:
        """As `_rows`."""
        if not (self._architecture.tiles_heads and name.endswith("linear_attn.out_proj.weight")):
            return None
        heads = self.config.size("linear_num_value_heads")
        is_moved = heads != self.config.size("linear_num_key_heads")
        return self._value_heads(self._value_width) if is_moved else None

    @property
    def _value_width(self) -> int:
        return self.config.size("linear_num_value_heads") * self.config.size("linear_value_head_dim")

    def _value_heads(self, count: int) -> Tensor:
        """In the file, the first of each key head's value heads come first."""
        keys, heads = (self.config.size(f"linear_num_{kind}_heads") for kind in ("key", "value"))
        return torch.arange(count, device="cpu").view(keys, heads // keys, -1).transpose(0, 1).flatten()
