"""A model's tensors: one safetensors file, or shards and their index."""

import concurrent.futures
import contextlib
import json
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from treadle.config.json_file import Config
from treadle.weights.checksum import matches
from treadle.weights.formats import FORMATS, Int8Weight, Kept, Weight, fp8, mxfp4
from treadle.weights.formats.blocks import BLOCK
from treadle.weights.gguf.names import models_among
from treadle.weights.manifest import Manifest
from treadle.weights.prequantized import Method
from treadle.weights.tensor_names import Piece, published
from treadle_common.errors import UserError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_WHOLE = 0, 0
"""As an FP8 block: a matrix has one scale."""

DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


def shard_names(folder: Path) -> list[str]:
    """The files that should hold a Hugging Face checkpoint's weights."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = Config.read(folder / INDEX_FILE).section("weight_map")
    names = sorted({index.text(tensor) for tensor in index})
    if not names or any(Path(name).name != name for name in names):
        raise UserError(f"{index.where} must name files that lie beside it")
    return names


def _only_gguf(model: object, files: list[str]) -> UserError:
    found = ", ".join(models_among(files))
    return UserError(f"{model} holds GGUF files; name one by its path, or on the hub as owner/repo:TAG. It has {found}")


def no_safetensors(model: object, files: list[str]) -> UserError:
    if models_among(files):
        return _only_gguf(model, files)
    if any(name.endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl")) for name in files):
        return UserError(
            f"{model} has only pickled weights, which can run code when loaded; "
            "use a safetensors copy, which transformers' save_pretrained writes"
        )
    return UserError(f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE}")


def no_config(model: object, files: list[str]) -> UserError:
    if models_among(files):
        return _only_gguf(model, files)
    if any(name.startswith(("ckpt-0", "tensor00000_000")) for name in files):
        return UserError(
            f"{model} holds xAI's own Grok-1 files, which are pickles and can run code when loaded; "
            "use a safetensors copy in the layout of hpcai-tech/grok-1, with --vocab-file tokenizer.model"
        )
    if "adapter_config.json" in files:
        return UserError(
            f"{model} holds only an adapter; use --model BASE --lora NAME=FOLDER, with a folder on this machine"
        )
    return UserError(f"{model} has no config.json, so it is not a Hugging Face checkpoint")


def fp8_block(config: Config) -> tuple[int, int] | None:
    """The size of the blocks that share a scale, in an FP8 checkpoint. It refuses a method that Treadle lacks."""
    if "quantization_config" not in config:
        return None
    settings = config.section("quantization_config")
    method, block = settings.text("quant_method", "an unnamed method"), settings.items("weight_block_size", int)
    if method.lower() in ("mxfp4", "gptq", "awq", "compressed-tensors"):
        return None
    if method.lower() == "fp8" and not block:
        return _WHOLE
    if method.lower() != "fp8" or len(block) != 2 or min(block) < 1:
        raise UserError(
            f"{config.where}: it is already quantised with {method}; "
            "use a copy in floats, FP8, GPTQ, AWQ, compressed-tensors or GGUF"
        )
    return block[0], block[1]


@dataclass(frozen=True)
class _Entry:
    path: Path
    dtype: str
    piece: Piece
    span: slice


class Tensors:
    """Every file's header is read at once, so that a truncated checkpoint is refused before any work is done."""

    _method: Method | None = None
    _block: tuple[int, int] | None = None

    def __init__(
        self,
        folder: Path,
        manifest: Manifest | None,
        block: tuple[int, int] | None,
        model_type: str,
        rank: int = 0,
        method: Method | None = None,
    ) -> None:
        self.on_read: Callable[[int], object] = lambda size: None
        """Told the bytes of each tensor, the first time that it is read."""
        self.total_bytes = 0
        self._folder, self._manifest, self._block, self._rank = folder, manifest, block, rank
        self._method = None if manifest else method
        self._entries: dict[str, _Entry] = {}
        self._seen: set[str] = set()
        self._checks: dict[str, concurrent.futures.Future[bool]] = {}
        for name in [manifest.weights_file(rank)] if manifest else shard_names(folder):
            path = folder / name
            if not path.exists():
                if name == SINGLE_FILE:
                    raise no_safetensors(folder, [file.name for file in folder.iterdir()])
                raise UserError(f"{path} is missing; fetch it again")
            self._entries |= _read_header(path, None if manifest else model_type)
            self.total_bytes += path.stat().st_size

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def holds(self, linear: str) -> bool:
        """Whether a layer's weight is here in any form: plain, quantised or packed."""
        return any(name.removeprefix("packed.").startswith(f"{linear}.") for name in self._entries)

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._entries:
            if name.replace(".weight", ".qweight") in self._entries:
                raise UserError(
                    f"{self._folder} has GPTQ or AWQ weights, but config.json has no quantization_config; "
                    "copy quantize_config.json there, with a quant_method"
                )
            raise self._fault(f"{self._folder} lacks the tensor {name}, which its config.json calls for")
        if self._entries[name].dtype not in DTYPES:
            raise self._wrong_dtype(name)
        return DTYPES[self._entries[name].dtype]

    @contextlib.contextmanager
    def checked_ahead(self, threads: int) -> Iterator[None]:
        """Checks an engine's tensors on other threads, while the body does the rest of the loading."""
        pool = concurrent.futures.ThreadPoolExecutor(threads)
        if self._manifest and self._manifest.engine:
            known = (name for name, entry in self._entries.items() if entry.dtype in DTYPES)
            self._checks = {name: pool.submit(lambda own: self._is_sound(own, self._view(own)), name) for name in known}
        try:
            yield
        finally:
            self._checks = {}
            pool.shutdown(cancel_futures=True)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """A view of the file. It has a mapping of its own, whose pages leave memory along with it."""
        tensor, entry = self._view(name), self._entries[name]
        if shape is not None and shape != tensor.shape:
            found = list(tensor.shape)
            raise self._fault(f"{entry.path}: {name} has shape {found}, but config.json implies {list(shape)}")
        if name not in self._seen:
            if not (self._checks[name].result() if name in self._checks else self._is_sound(name, tensor)):
                raise self._fault(f"{entry.path} is damaged: {name} has the wrong checksum; make it again")
            self._seen.add(name)
            self.on_read(tensor.nbytes)
        return tensor

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Float32, bfloat16 or float16. Quantised weights come times their scales."""
        if name.endswith(".weight") and (method := self._method_of(linear := name.removesuffix(".weight"))):
            weight = method.weight(self, linear, shape)
            return weight if isinstance(weight, torch.Tensor) else weight.restored(shape[-1])
        if self._is_mxfp4(name):
            return mxfp4.dequantize(*self._mxfp4(name, shape), shape[-1])
        tensor = self.read(name, shape)
        if tensor.dtype == torch.float8_e4m3fn and self._block == _WHOLE:
            return tensor.float() * self._fp8_scales(name, shape).float().flatten()
        if tensor.dtype == torch.float8_e4m3fn and self._block and len(shape) == 2:
            return fp8.dequantize(tensor, self._fp8_scales(name, shape), self._block)
        if tensor.itemsize == 1 or (tensor.dtype == torch.int32 and self._method):
            raise self._wrong_dtype(name)
        return tensor

    def weight(self, linear: str, shape: tuple[int, ...]) -> Weight:
        """In whichever format the file holds it."""
        for format in FORMATS if self._manifest else ():
            if f"{linear}.weight_{format.name}" in self:
                return format.read(self.read, linear, shape)
        if method := self._method_of(linear):
            return method.weight(self, linear, shape)
        if self._is_mxfp4(f"{linear}.weight") and not shape[-1] % BLOCK:
            return mxfp4.as_blocks(*self._mxfp4(f"{linear}.weight", shape))
        if block := self._fp8_block(name := f"{linear}.weight", shape):
            return fp8.Fp8Weight.of(self.read(name, shape), self._fp8_scales(name, shape), block)
        return self.floats(name, shape)

    def kept(self, linear: str, shape: tuple[int, ...], has_fp8: bool = False) -> Kept | None:
        """How a weight keeps the precision that another program gave it. None if that is for `--quant` to say."""
        if method := self._method_of(linear):
            return method.kept(self, linear, shape, has_fp8)
        if has_fp8 and self._fp8_block(f"{linear}.weight", shape):
            return Kept("FP8", fp8.Fp8Weight)
        if self._is_mxfp4(f"{linear}.weight"):
            return Kept("MXFP4", Int8Weight if shape[-1] % BLOCK else mxfp4.FORMAT)
        return Kept("floats", None) if self._method or (has_fp8 and self._block) else None

    def _method_of(self, linear: str) -> Method | None:
        return self._method if self._method and self._method.holds(self, linear) else None

    def _fp8_block(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """What shares a scale, if the tensor can be an `Fp8Weight`."""
        if not (self._block and len(shape) == 2 and name in self and self.dtype(name) == torch.float8_e4m3fn):
            return None
        block = shape if self._block == _WHOLE else self._block
        return block if fp8.Fp8Weight.fits(block, shape[1]) else None

    def _fp8_scales(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """One for each block, in two dimensions."""
        if self._block and self._block != _WHOLE:
            blocks = tuple(-(-size // block) for size, block in zip(shape, self._block, strict=True))
            return self.read(f"{name}_scale_inv", blocks)
        if (scale := self.read(f"{name}_scale_inv")).numel() != 1:
            raise UserError(f"{self._folder}: {name} has several scales, and config.json no weight_block_size")
        return scale.view(1, 1)

    def _is_mxfp4(self, name: str) -> bool:
        return f"{name}_blocks" in self._entries or (
            f"{name}_scale_inv" in self._entries and self.dtype(name) == torch.int8
        )

    def _mxfp4(self, name: str, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """Values and scales, by gpt-oss's names or by DeepSeek-V4's."""
        groups = (*shape[:-1], -(-shape[-1] // BLOCK))
        if f"{name}_blocks" in self._entries:
            return self.read(f"{name}_blocks", (*groups, BLOCK // 2)), self.read(f"{name}_scales", groups)
        return self.read(name, (*shape[:-1], groups[-1] * BLOCK // 2)), self.read(f"{name}_scale_inv", groups)

    def _is_sound(self, name: str, tensor: torch.Tensor) -> bool:
        return not self._manifest or matches(tensor, self._manifest.tensors.get(self._manifest.key(name, self._rank)))

    def _view(self, name: str) -> torch.Tensor:
        dtype, entry = self.dtype(name), self._entries[name]
        data = map_bytes(entry.path, entry.span)
        return entry.piece.view((data.clone() if entry.span.start % dtype.itemsize else data).view(dtype))

    def _fault(self, symptom: str) -> UserError:
        is_split = self._manifest and self._manifest.is_split
        return UserError(symptom + ("; were the ranks' files swapped or renamed?" if is_split else ""))

    def _wrong_dtype(self, name: str) -> UserError:
        entry = self._entries[name]
        return UserError(f"{entry.path}: {name} is {entry.dtype}; use float32, bfloat16, float16 or FP8 block weights")


def _read_header(path: Path, model_type: str | None) -> dict[str, _Entry]:
    """The library checks the file, but does not tell where its tensors lie. With no `model_type`, names stay."""
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}); fetch it again") from error
    except (OSError, MemoryError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    header.pop("__metadata__", None)
    entries: dict[str, _Entry] = {}
    for stored, entry in header.items():
        first, last = (start + at for at in entry["data_offsets"])
        shape = entry["shape"]
        for piece in [Piece(stored, shape)] if model_type is None else published(stored, shape, model_type):
            size = (last - first) // piece.count
            span = slice(first + piece.index * size, first + (piece.index + 1) * size)
            entries[piece.name] = _Entry(path, entry["dtype"], piece, span)
    return entries


def map_bytes(path: Path, span: slice) -> torch.Tensor:
    start, stop, _ = span.indices(path.stat().st_size)
    lead = start % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), lead + stop - start, access=mmap.ACCESS_COPY, offset=start - lead)
        return torch.frombuffer(memory, dtype=torch.uint8, offset=lead)
    except OSError as error:
        raise UserError(f"cannot map {path} into memory: {error}") from error
