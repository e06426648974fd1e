"""A tiny model with one layer that another library quantised, and in `floats` the same model unpacked."""

import safetensors.torch

from npu.tests import tiny
from npu.tests.weights.make_packed_layers import CASES, FILE, ROWS, WIDTH

LAYER = "model.layers.0.mlp.down_proj"


def write(folder, case, edit=lambda tensors: None, **changes):
    own = {
        name.partition(".")[2]: t
        for name, t in safetensors.torch.load_file(FILE).items()
        if name.startswith(f"{case}.")
    }
    unpacked, sizes = own.pop("unpacked"), {"hidden_size": ROWS, "intermediate_size": WIDTH}
    edit(own)

    def pack(tensors):
        del tensors[f"{LAYER}.weight"]
        tensors.update({f"{LAYER}.{name}": tensor for name, tensor in own.items()})

    tiny.write_model(folder / "floats", edit=lambda tensors: tensors.update({f"{LAYER}.weight": unpacked}), **sizes)
    return tiny.write_model(folder, edit=pack, quantization_config=CASES[case] | changes, **sizes)
