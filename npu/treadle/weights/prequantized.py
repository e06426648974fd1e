"""Safetensors checkpoints that GPTQ, AWQ or compressed-tensors has quantised."""

import abc
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import xxhash
from torch import Tensor

from treadle.config.json_file import Config
from treadle.weights.formats import Int8Weight, Kept, Weight
from treadle.weights.formats.blocks import AFFINE_FORMATS, AffineWeight
from treadle.weights.formats.fp8 import Fp8Weight
from treadle_common.errors import UserError

Shape = tuple[int, ...]


class Files(Protocol):
    def __contains__(self, name: str) -> bool: ...
    def dtype(self, name: str) -> torch.dtype: ...
    def read(self, name: str, shape: Shape | None = None) -> Tensor: ...


class Grouping(NamedTuple):
    bits: int
    size: int
    """How many inputs share a scale."""
    order: Tensor | None = None
    """The inputs, group by group, if a group's do not lie together."""

    def format(self, width: int) -> type[AffineWeight] | None:
        fitting = (each for each in AFFINE_FORMATS if not (width % each.block or self.size % each.block))
        return next((each for each in fitting if each.bits == max(self.bits, 4)), None)


@dataclass(frozen=True)
class Method(abc.ABC):
    """A weight is `(level - zero) * scale`."""

    name: str
    settings: Config

    @abc.abstractmethod
    def holds(self, files: Files, linear: str) -> bool: ...

    @abc.abstractmethod
    def _grouping(self, files: Files, linear: str, shape: Shape) -> Grouping: ...

    @abc.abstractmethod
    def _unpack(self, files: Files, linear: str, shape: Shape, grouping: Grouping) -> tuple[Tensor, Tensor, Tensor]:
        """Levels as uint8 `[rows, width]`, and scales and zeros as `[rows, groups]`."""

    def kept(self, files: Files, linear: str, shape: Shape, has_fp8: bool) -> Kept:
        grouping = self._grouping(files, linear, shape)
        order = 0 if grouping.order is None else xxhash.xxh3_64_intdigest(grouping.order.numpy().tobytes())
        return Kept(f"{self.name} {grouping.bits}-bit", grouping.format(shape[1]) or Int8Weight, order)

    def weight(self, files: Files, linear: str, shape: Shape) -> Weight:
        grouping, width = self._grouping(files, linear, shape), shape[1]
        levels, scales, zeros = self._unpack(files, linear, shape, grouping)
        levels = levels if grouping.order is None else levels[:, grouping.order]
        format = grouping.format(width)
        groups = torch.arange(0, width, format.block if format else 1, device="cpu") // grouping.size
        if format:
            return format.of(levels, scales[:, groups], zeros[:, groups], grouping.order)
        floats = (levels.float() - zeros[:, groups]) * scales[:, groups]
        return floats if grouping.order is None else floats[:, grouping.order.argsort()]

    def _ordered(self, files: Files, name: str, width: int, bits: int, size: int, is_reordered: bool) -> Grouping:
        """`name`, if it is there, has each input's group."""
        if is_reordered and size < width and name not in files:
            raise UserError(f"{self.settings.where} groups the inputs by their activations, but there is no {name}")
        usual = torch.arange(width, device="cpu") // size
        if name not in files or torch.equal(stated := files.read(name, (width,)).long(), usual):
            return Grouping(bits, size)
        groups, order = stated.sort(stable=True)
        if not torch.equal(groups, usual):
            raise UserError(f"{self.settings.where}: {name} does not put {size} inputs in each group")
        return Grouping(bits, size, order.int())

    def _fields(self, files: Files, name: str, shape: Shape, bits: int, axis: int) -> Tensor:
        """uint8 of that `shape`, from int32 words that each hold several along `axis`, the lowest bits first."""
        words = list(shape)
        words[axis] = -(-shape[axis] * bits // 32)
        if files.dtype(name) != torch.int32:
            raise UserError(f"{self.settings.where}: {name} must be int32")
        packed = files.read(name, tuple(words)).movedim(axis, -1)
        packed = packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
        fields = torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
        return fields.flatten(-2)[:, : shape[axis]].movedim(-1, axis)


class Gptq(Method):
    def holds(self, files: Files, linear: str) -> bool:
        return f"{linear}.qweight" in files

    def _grouping(self, files: Files, linear: str, shape: Shape) -> Grouping:
        size = self.settings.values.get("group_size", 128)
        size = shape[1] if size == -1 else min(self.settings.size("group_size", 128), shape[1])
        is_reordered = self.settings.switch("desc_act", False) and not self.settings.switch("static_groups", False)
        return self._ordered(files, f"{linear}.g_idx", shape[1], self.settings.size("bits", 4), size, is_reordered)

    def _unpack(self, files: Files, linear: str, shape: Shape, grouping: Grouping) -> tuple[Tensor, Tensor, Tensor]:
        (rows, width), bits = shape, grouping.bits
        groups = -(-width // grouping.size), rows
        zeros = self._fields(files, f"{linear}.qzeros", groups, bits, 1)
        if _gptq_format(self.settings) == "gptq":  # The first version stores each zero less one.
            zeros = zeros + 1 & (1 << bits) - 1
        levels = self._fields(files, f"{linear}.qweight", (width, rows), bits, 0)
        return levels.T, files.read(f"{linear}.scales", groups).T, zeros.T


class Awq(Gptq):
    def _unpack(self, files: Files, linear: str, shape: Shape, grouping: Grouping) -> tuple[Tensor, Tensor, Tensor]:
        def by_rows(name: str, columns: int) -> Tensor:
            # A word has four even outputs, and then the odd ones between them.
            fields = self._fields(files, f"{linear}.{name}", (columns, shape[0] + -shape[0] % 8), 4, 1)
            return fields.reshape(columns, -1, 2, 4).mT.flatten(1).T[: shape[0]]

        groups = -(-shape[1] // grouping.size)
        scales = files.read(f"{linear}.scales", (groups, shape[0])).T
        return by_rows("qweight", shape[1]), scales, by_rows("qzeros", groups)


class CompressedTensors(Method):
    """A layer's tensors say which of the file's schemes it has."""

    def holds(self, files: Files, linear: str) -> bool:
        return f"{linear}.weight_scale" in files

    def kept(self, files: Files, linear: str, shape: Shape, has_fp8: bool) -> Kept:
        if not _is_fp8(files, linear):
            return super().kept(files, linear, shape, has_fp8)
        is_kept = has_fp8 and Fp8Weight.fits(self._scales(files, linear, shape)[1], shape[1])
        return Kept("FP8", Fp8Weight if is_kept else Int8Weight)

    def weight(self, files: Files, linear: str, shape: Shape) -> Weight:
        if not _is_fp8(files, linear):
            return super().weight(files, linear, shape)
        scales, (rows, columns) = self._scales(files, linear, shape)
        if Fp8Weight.fits((rows, columns), shape[1]):
            return Fp8Weight.of(files.read(f"{linear}.weight", shape), scales, (rows, columns))
        spread = scales.float().repeat_interleave(rows, 0)[: shape[0]].repeat_interleave(columns, 1)[:, : shape[1]]
        return files.read(f"{linear}.weight", shape).float() * spread

    def _scales(self, files: Files, linear: str, shape: Shape) -> tuple[Tensor, Shape]:
        """And the rows and columns that share one."""
        scales = torch.atleast_2d(files.read(f"{linear}.weight_scale"))
        blocks = [shape, (1, shape[1])]
        for scheme in _schemes(self.settings):
            blocks.append((1, scheme.size("group_size") if scheme.values.get("group_size", -1) != -1 else shape[1]))
            blocks.append(tuple(scheme.items("block_structure", int)))
        for block in blocks:
            if (
                len(block) == 2
                and min(block) > 0
                and scales.shape == (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
            ):
                return scales, block
        raise UserError(f"{self.settings.where}: no scheme gives {linear}.weight_scale the shape {list(scales.shape)}")

    def _grouping(self, files: Files, linear: str, shape: Shape) -> Grouping:
        # Unpacked levels are int8 whatever their range, so they get the most bits of any scheme.
        sizes = sorted(each.size("num_bits") for each in _schemes(self.settings))
        bits, packed = sizes[-1], f"{linear}.weight_packed"
        if packed in files:
            words = files.read(packed).shape[-1]
            bits = next((each for each in sizes if -(-shape[1] * each // 32) == words), bits)
        size = min(self._scales(files, linear, shape)[1][1], shape[1])
        is_reordered = all(
            each.values.get("actorder") in (True, "group", "dynamic") for each in _schemes(self.settings)
        )
        return self._ordered(files, f"{linear}.weight_g_idx", shape[1], bits, size, is_reordered)

    def _unpack(self, files: Files, linear: str, shape: Shape, grouping: Grouping) -> tuple[Tensor, Tensor, Tensor]:
        bits, (scales, (rows, _)) = grouping.bits, self._scales(files, linear, shape)
        middle, zero_name = 1 << bits - 1, f"{linear}.weight_zero_point"
        if f"{linear}.weight_packed" in files:
            levels = self._fields(files, f"{linear}.weight_packed", shape, bits, 1)
        elif files.dtype(f"{linear}.weight") == torch.int8:
            levels = files.read(f"{linear}.weight", shape).view(torch.uint8) + middle
        else:
            raise UserError(f"{self.settings.where}: {linear}.weight has a scale, but is neither int8 nor FP8")
        if zero_name not in files:
            zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        elif files.dtype(zero_name) == torch.int32:
            zeros = self._fields(files, zero_name, tuple(scales.shape), bits, 0)
        else:
            stored = files.read(zero_name, tuple(files.read(f"{linear}.weight_scale").shape))
            zeros = (stored.int() + middle).view(scales.shape)
        return levels, scales.repeat_interleave(rows, 0)[: shape[0]], zeros.repeat_interleave(rows, 0)[: shape[0]]


def read_method(config: Config) -> Method | None:
    """None if the checkpoint has none of the three."""
    settings = config.section("quantization_config")
    match settings.text("quant_method", "").lower():
        case "gptq":
            _allow(settings, "bits", 2, 4, 8)
            for key in ("dynamic", "is_marlin_format", "rotation", "adapter"):
                _allow(settings, key, None, False, {})
            _allow(settings, "pack_dtype", None, "int32")
            _gptq_format(settings)
            return Gptq("GPTQ", settings)
        case "awq":
            _allow(settings, "bits", 4)
            for key in ("dynamic", "rotation", "adapter"):
                _allow(settings, key, None, {})
            _allow(settings, "version", None, "gemm", "GEMM")
            _allow(settings, "format", None, "gemm")
            _allow(settings, "backend", None, "autoawq", "auto")
            return Awq("AWQ", settings)
        case "compressed-tensors":
            stored = [f"{kind}-quantized" for kind in ("pack", "int", "float", "naive")]
            _allow(settings, "format", *stored, "mixed-precision")
            _allow(settings, "quantization_status", None, "compressed")
            _allow(settings, "transform_config", None, {})
            _allow(settings.section("sparsity_config"), "format", None, "dense")
            for scheme in _schemes(settings):
                _allow(scheme, "num_bits", *([8] if scheme.text("type", "int") == "float" else [4, 8]))
            return CompressedTensors("compressed-tensors", settings)
    return None


def _allow(settings: Config, key: str, *values: object) -> None:
    if (value := settings.values.get(key)) not in values:
        allowed = " or ".join(str(each) for each in values if each)
        raise UserError(
            f"{settings.where}: {key} is {value!s:.80}, and Treadle reads only {allowed or 'files with none'}"
        )


def _gptq_format(settings: Config) -> str:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    return settings.with_values(**{key: settings.text(key, "gptq")}).choice(key, ["gptq", "gptq_v2"])


def _schemes(settings: Config) -> list[Config]:
    groups = settings.section("config_groups")
    schemes = [groups.section(name).section("weights") for name in groups if "weights" in groups.section(name)]
    if not schemes:
        raise UserError(f"{groups.where} has no scheme for weights")
    return schemes


def _is_fp8(files: Files, linear: str) -> bool:
    return f"{linear}.weight" in files and files.dtype(f"{linear}.weight") == torch.float8_e4m3fn
