"""The stream and scope helpers of treadle.common_utils, in each mode."""

import inspect
import sys

import pytest
import torch

from treadle.backends.ascend.scopes import Scopes
from treadle.common_utils import ascend as helpers
from treadle_common.errors import UserError


@pytest.fixture(autouse=True)
def _no_streams_yet(monkeypatch):
    monkeypatch.setattr(helpers, "_scopes", Scopes("ge_graph"))


def layer(x, weight, events, on=True):
    """Uses every helper under one flag."""
    with helpers.superkernel_scope(on, "layer"):
        doubled = x * 2
        helpers.npu_prefetch(on, weight, doubled, 64)
        helpers.record_stream(on, doubled, "side")
        helpers.record_event(on, events, 0)
        with helpers.npu_stream_switch(on, "side"), helpers.limit_core_num(on, "4", "8"):
            helpers.wait_event(on, events, 0)
            aside = helpers.npu_wait_tensor(on, doubled, x) @ weight
            helpers.record_event(on, events, 1)
        helpers.wait_event(on, events, 1)
        helpers.record_stream(on, aside, "default")
        return aside + 1


def inputs():
    return torch.arange(8.0).view(2, 4), torch.eye(4)


def assert_right(result):
    assert result.tolist() == [[1, 3, 5, 7], [9, 11, 13, 15]]


def test_the_signatures_are_upstreams():
    def signature(name):
        parameters = inspect.signature(getattr(helpers, name)).parameters.values()
        return ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)

    upstream = {
        "superkernel_scope": "enable, scope, options=None",
        "npu_stream_switch": "switch_flag, stream_tag, stream_priority=0",
        "limit_core_num": "switch_flag, aic_num, aiv_num",
        "npu_wait_tensor": "switch_flag, out, wait_tensor",
        "record_event": "switch_flag, events, idx",
        "wait_event": "switch_flag, events, idx",
        "record_stream": "switch_flag, out, stream_id",
        "npu_prefetch": "switch_flag, weight, depend, size, offset=0",
    }
    assert {name: signature(name) for name in upstream} == upstream


def test_switched_off_they_need_no_ascend_software(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert_right(layer(*inputs(), None, on=False))
    with pytest.raises(KeyError), helpers.FakeContextManager():
        raise KeyError
    with pytest.raises(UserError, match="torch-npu"):
        layer(*inputs(), None)


@pytest.mark.parametrize("exe_mode", [None, "acl_graph"])
def test_eager_code_and_npugraph_ex_get_real_streams_and_plain_events(double, exe_mode):
    run = layer
    if exe_mode:
        helpers.set_exe_mode(exe_mode)
        run = torch.compile(layer, backend="npugraph_ex", fullgraph=True, dynamic=False)
    x, weight = inputs()
    with double.streams:
        assert_right(run(x, weight, [double.torch_npu.npu.Event() for _ in range(2)]))
    (side,) = double.side_streams
    assert side.work == [("aten.mm.default", (4, 8))]
    assert (double.markers, double.streams.unkept, double.calls["npu_prefetch"]) == ([], [], 1)


def test_a_ge_graph_gets_markers_and_no_events(tracing_double):
    torchair = tracing_double.torchair
    backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=False)
    assert_right(compiled(*inputs(), [None, None]))
    assert tracing_double.markers == ["super_kernel layer", "stream side 0", "cores 4 8", "wait_tensor", *["end"] * 3]
    assert_right(compiled(*inputs(), None, on=False))


def test_waiting_for_a_tensor_orders_eager_streams(double):
    x = torch.ones(3)
    with double.streams:
        with helpers.npu_stream_switch(True, "side", 1):
            aside = x * 2
        with pytest.raises(AssertionError, match="races"):
            aside + 1
        assert (helpers.npu_wait_tensor(True, x, aside) + aside).tolist() == [3, 3, 3]
    assert double.side_streams[0].priority == 1


def test_prefetches_that_the_operator_would_refuse(double):
    weight = torch.ones(4)
    helpers.npu_prefetch(True, weight, None, 0)
    helpers.npu_prefetch(True, weight, None, 8, offset=16)
    torch.compile(helpers.npu_prefetch, backend="npugraph_ex", fullgraph=True, dynamic=False)(True, weight, None, 8)
    assert not double.calls
    for size, offset in [(-1, 0), (8, -1), (8, 17)]:
        with pytest.raises(ValueError, match="of a weight of 16 bytes"):
            helpers.npu_prefetch(True, weight, None, size, offset)


def test_an_unknown_mode_is_refused():
    with pytest.raises(UserError, match=r"ge_graph.*not 'graph'"):
        helpers.set_exe_mode("graph")
