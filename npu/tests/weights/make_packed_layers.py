"""Writes packed_layers.safetensors: one layer as AutoGPTQ and AutoAWQ pack it, and as each unpacks it again.

Both need far more than their packers do, so they are not among the project's packages:

    pip install --no-deps --target FOLDER auto-gptq==0.7.1 autoawq==0.2.9
    python make_packed_layers.py FOLDER
"""

import importlib
import sys
import types
from pathlib import Path

import safetensors.torch
import torch

FILE = Path(__file__).with_name("packed_layers.safetensors")
ROWS, WIDTH = 32, 256
CASES = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "gptq_desc_act": {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": True},
    "gptq_8": {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False},
    "gptq_2": {"quant_method": "gptq", "bits": 2, "group_size": 32, "sym": True},
    "gptq_groups_of_16": {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
}


def packed(settings):
    bits, size = settings["bits"], settings["group_size"] % (WIDTH + 1)
    groups = (torch.randperm(WIDTH) if settings.get("desc_act") else torch.arange(WIDTH)) // size
    # So few bits that the libraries' float16 arithmetic is exact.
    scales = torch.randint(4, 8, (ROWS, WIDTH // size)) / 2 ** (bits + 4)
    zeros = torch.full_like(scales, 1 << bits - 1) if settings.get("sym") else torch.randint_like(scales, 1, 1 << bits)
    linear = torch.nn.Linear(WIDTH, ROWS, bias=False)
    linear.weight.data = (torch.randint(1 << bits, (ROWS, WIDTH)) - zeros[:, groups]) * scales[:, groups]
    if settings["quant_method"] == "awq":
        gemm = importlib.import_module("awq.modules.linear.gemm")
        layer = gemm.WQLinear_GEMM.from_linear(
            linear, bits, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        unpacked = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, bits, size)
    else:
        layer = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
            bits, size, WIDTH, ROWS, False
        )
        layer.pack(linear, scales, zeros, groups.int())
        unpacked = layer(torch.eye(WIDTH))
    assert torch.equal(unpacked.T.float(), linear.weight)
    return layer.state_dict() | {"unpacked": unpacked.T.half()}


def main(folder):
    # Their __init__.py files import every model, so empty packages stand in for those.
    for name in ("auto_gptq", "auto_gptq.nn_modules", "awq", "awq.modules", "awq.modules.linear", "awq.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(folder, *name.split(".")))]
    torch.manual_seed(0)
    tensors = {f"{case}.{name}": each.contiguous() for case in CASES for name, each in packed(CASES[case]).items()}
    safetensors.torch.save_file(tensors, FILE)


if __name__ == "__main__":
    main(sys.argv[1])
