"""Every module of torch.nn is compiled whole, and then agrees with eager on other values."""

import re

import pytest
import torch
from torch import nn, rand, randn
from torch.testing import assert_close

import treadle_jit as jit
from treadle_common.errors import UserError

pytestmark = [pytest.mark.usefixtures("compiled_wins"), pytest.mark.filterwarnings("ignore::FutureWarning")]

WITHOUT_FORWARD = r"Module|Container|(Module|Parameter)(List|Dict)|RNN(Cell)?Base"
NAMES = sorted(
    name
    for name, value in vars(nn).items()
    if isinstance(value, type) and issubclass(value, nn.Module) and not re.fullmatch(WITHOUT_FORWARD, name)
)
NOT_IN_TORCHSCRIPT = ["CrossMapLRN2d", "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d"]


def image(name):
    return randn(3, 4, *[6] * int(name[-2]))


def labels(*shape):
    return torch.randint(4, shape)


def signs(*shape):
    return randn(shape).sign()


def layer(name):
    return getattr(nn, name)(4, 2, 8)


def pooled(name):
    return getattr(nn, name.replace("Unp", "P"))(2, return_indices=True)(image(name))


# By the first pattern that matches a name: a function from it to the module's arguments, and one to a call's.
TABLE = {
    r"Lazy.*Norm.d": (lambda _: (), lambda name: [image(name)]),
    r"LazyConv.*": (lambda _: (2, 3), lambda name: [image(name)]),
    r"Conv.*": (lambda _: (4, 2, 3), lambda name: [image(name)]),
    r"MaxUnpool.d": (lambda _: (2,), pooled),
    r"LPPool.d": (lambda _: (2, 2), lambda name: [image(name)]),
    r"ConstantPad.d": (lambda _: (1, 0.5), lambda name: [image(name)]),
    r"FractionalMaxPool.d": (lambda _: (2, 3), lambda name: [image(name)]),
    r"Upsampl.*": (lambda _: (9,), lambda _: [image("2d")]),
    r"NLLLoss2d": (lambda _: (), lambda _: [image("2d"), labels(3, 6, 6)]),
    r"(Dropout|Softmax).d": (lambda _: (), lambda name: [image(name)]),
    r".*[123]d": (lambda _: (4,), lambda name: [image(name)]),
    r"ChannelShuffle|Pixel.*|Unfold|LocalResponseNorm": (lambda _: (2,), lambda _: [image("2d")]),
    r"Fold": (lambda _: (3, 2), lambda _: [randn(3, 4, 4)]),
    r"GroupNorm": (lambda _: (2, 4), lambda _: [image("1d")]),
    r"LazyLinear|LayerNorm|RMSNorm|SyncBatchNorm": (lambda _: (4,), lambda _: [randn(3, 4)]),
    r"Linear|.*Cell|Threshold": (lambda _: (4, 2), lambda _: [randn(3, 4)]),
    r"RNN|LSTM|GRU": (lambda _: (8, 8, 2), lambda _: [randn(5, 3, 8)]),
    r"Bilinear": (lambda _: (4, 4, 2), lambda _: [randn(3, 4), randn(3, 4)]),
    r"Embedding(Bag)?": (lambda _: (4, 2), lambda _: [labels(3, 5)]),
    r"Unflatten": (lambda _: (1, (2, 2)), lambda _: [randn(3, 4)]),
    r"(Log)?Softm(ax|in)": (lambda _: (1,), lambda _: [randn(3, 4)]),
    r"Sequential": (lambda _: (nn.Linear(4, 2), nn.Tanh()), lambda _: [randn(3, 4)]),
    r"DataParallel": (lambda _: (nn.Linear(4, 2),), lambda _: [randn(3, 4)]),
    r"MultiheadAttention": (lambda _: (4, 2), lambda _: list(randn(3, 5, 3, 4))),
    r"TransformerEncoderLayer": (lambda _: (4, 2, 8), lambda _: [randn(5, 3, 4)]),
    r"TransformerDecoderLayer": (lambda _: (4, 2, 8), lambda _: list(randn(2, 5, 3, 4))),
    r"TransformerEncoder": (lambda name: (layer(name + "Layer"), 1, None, False), lambda _: [randn(5, 3, 4)]),
    r"TransformerDecoder": (lambda name: (layer(name + "Layer"), 1), lambda _: list(randn(2, 5, 3, 4))),
    r"Transformer": (lambda _: (4, 2, 1, 1, 8), lambda _: list(randn(2, 5, 3, 4))),
    r"AdaptiveLogSoftmaxWithLoss": (lambda _: (8, 4, [2]), lambda _: [randn(4, 8), torch.randperm(4)]),
    r"LinearCrossEntropyLoss": (lambda _: (8, 4), lambda _: [randn(3, 8), labels(3)]),
    r"CTCLoss": (lambda _: (), lambda _: [randn(6, 3, 5), labels(3, 2) + 1, torch.full([3], 6), torch.full([3], 2)]),
    r"(CrossEntropy|NLL|MultiMargin)Loss": (lambda _: (), lambda _: [randn(3, 4), labels(3)]),
    r"MultiLabelMarginLoss": (lambda _: (), lambda _: [randn(3, 4), labels(3, 4)]),
    r"CosineEmbeddingLoss": (lambda _: (), lambda _: [randn(3, 4), randn(3, 4), signs(3)]),
    r"MarginRankingLoss": (lambda _: (), lambda _: [randn(3), randn(3), signs(3)]),
    r"GaussianNLLLoss|Triplet.*": (lambda _: (), lambda _: list(rand(3, 3, 4))),
    r".*Loss|CosineSimilarity|PairwiseDistance": (lambda _: (), lambda _: list(rand(2, 3, 4))),
    r".*": (lambda _: (), lambda _: [randn(3, 4)]),
}


def specimen(name):
    settings, call = next(row for pattern, row in TABLE.items() if re.fullmatch(pattern, name))
    module = getattr(nn, name)(*settings(name)).eval()
    return module, lambda: tuple(call(name))


def assert_compiled(name, backend):
    module, make_call = specimen(name)
    if name.startswith("Lazy"):
        with pytest.raises(UserError, match="call it once"):
            jit.optimize(module, make_call())
        module(*make_call())
    fast = jit.optimize(module, make_call(), backends=[backend], progress=False, cache=False)
    report = jit.get_report(fast)
    if name.startswith("Fractional"):
        assert "draws random numbers" in report.note
        return
    assert report.backend == backend, report
    for weight in module.parameters():
        weight.data.normal_()
    call = make_call()
    with torch.no_grad():
        assert_close(fast(*call), module(*call))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NOT_IN_TORCHSCRIPT])
def test_torchscript(name):
    assert_compiled(name, "torchscript")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU", *NOT_IN_TORCHSCRIPT])
def test_inductor(name):
    assert_compiled(name, "torch_compile" if name == "CrossMapLRN2d" else "aot_inductor")


def test_a_recurrent_layer_is_remembered_for_other_weights_and_saved(tmp_path):
    first, second = (
        jit.optimize(nn.LSTM(8, 8).eval(), randn(5, 3, 8), backends=["torchscript"], progress=False) for _ in range(2)
    )
    assert (jit.get_report(first).remembered, jit.get_report(second).remembered) == (False, True)
    jit.save(second, tmp_path / "lstm.tjit")
    x = randn(9, 3, 8)
    assert_close(jit.load(tmp_path / "lstm.tjit")(x), nn.LSTM.forward(second, x))
