"""Stand-ins for the modules torch_npu and torchair, on the CPU.

Each operator is declared by the wheel's own schema, and each call's results must have the shapes and dtypes that the
wheel's meta kernel gives. The values come from double_operators.py.
"""

import collections
import contextlib
import functools
import inspect
import sys
import types
from typing import ClassVar
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from npu.tests.backends.ascend import double_operators, wheel
from npu.tests.backends.ascend.double_streams import Event, Stream, Streams

OPERATORS = {name: kernel for name, kernel in vars(double_operators).items() if name.startswith("npu_")}
ATTENTION = "npu_fused_infer_attention_score_v2"
_NO_META_KERNEL = {"npu_format_cast"}
CORES = {"cube_core_num": 24, "vector_core_num": 48}


class Double:
    """`install` puts it in sys.modules. Graphs go through the real Dynamo only with `traces`, which is slow."""

    active: ClassVar["Double"]

    def __init__(self, traces=False, devices=1):
        self.traces, self.devices, self.device = traces, devices, 0
        self.cached_bytes = 0
        """What the allocator keeps of tensors that are gone."""
        self.calls = collections.Counter()
        self.layouts = set()
        """Of attention calls: the layout, and whether it was paged."""
        self.markers = []
        self.graphs = []
        """The mode and settings of each compilation."""
        self.cache_keys = []
        self.running = None
        """The mode of the graph that is running."""
        self.replays = 0
        self.streams = Streams(self._refuse_in_ge)
        self.side_streams = []
        self.torch_npu, self.torchair = self._torch_npu(), self._torchair()

    def install(self, monkeypatch):
        Double.active = self
        monkeypatch.setitem(sys.modules, "torch_npu", self.torch_npu)
        monkeypatch.setitem(sys.modules, "torchair", self.torchair)
        if self.traces:
            _register_npugraph_ex()
        else:
            monkeypatch.setattr(torch, "compile", _compile_without_tracing)
            monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: self.streams.keep(tensor, on))
        return self

    def compiled(self, mode, settings, function):
        self.graphs.append((mode, settings))

        def run(*arguments):
            self.running, self.replays = mode, self.replays + 1
            try:
                return function(*arguments)
            finally:
                self.running = None

        return run

    def _refuse_in_ge(self, what):
        if self.running == "ge_graph":
            raise NotImplementedError(f"a GE graph cannot hold {what}")

    def _torch_npu(self):
        def new_stream(priority=0):
            self.side_streams.append(Stream(self.streams, priority))
            return self.side_streams[-1]

        @contextlib.contextmanager
        def limit_core_num(op_aicore_num, op_vectorcore_num, stream=None):
            self._refuse_in_ge("npugraph_ex's limit")
            assert (type(op_aicore_num), type(op_vectorcore_num)) == (int, int)
            with mock.patch.object(stream or self.streams.current, "cores", (op_aicore_num, op_vectorcore_num)):
                yield

        def cache_compile(func, *, dynamic=True, cache_dir=None, **kwargs):
            return self._cached(func, cache_dir, backend="npugraph_ex", dynamic=dynamic, **kwargs)

        npu = _module(
            "torch_npu.npu",
            device_count=lambda: self.devices,
            set_device=lambda device: setattr(self, "device", device),
            device=lambda device: mock.patch.object(self, "device", device.index or 0),
            current_device=lambda: self.device,
            get_device_name=lambda device: "a test double",
            get_device_limit=lambda device: CORES,
            mem_get_info=lambda device: ((3 << 30) - self.cached_bytes, 4 << 30),
            empty_cache=lambda: setattr(self, "cached_bytes", 0),
            config=types.SimpleNamespace(allow_internal_format=False),
            Stream=new_stream,
            Event=lambda: Event(self.streams),
            stream=self.streams.use,
            current_stream=lambda: self.streams.current,
            default_stream=lambda: self.streams.default,
            npugraph_ex=_module(
                "npugraph_ex",
                scope=_module("scope", limit_core_num=limit_core_num),
                inference=_module("inference", cache_compile=cache_compile),
            ),
        )
        operators = {name: getattr(_operators(), name) for name in OPERATORS}
        return _module("torch_npu", __version__="0", npu=npu, **operators)

    def _torchair(self):
        def get_npu_backend(*, compiler_config=None):
            settings = vars(compiler_config.experimental_config)
            assert set(settings) <= wheel.options("dynamo/torchair/configs/experimental_config.py")
            return lambda graph, inputs: self.compiled("ge_graph", settings, graph)

        def cache_compile(func, *, config=None, dynamic=True, cache_dir=None, ge_cache=False):
            return self._cached(func, cache_dir, backend=get_npu_backend(compiler_config=config), dynamic=dynamic)

        scopes = {each.__name__: each for each in (super_kernel, npu_stream_switch, limit_core_num, npu_wait_tensor)}
        return _module(
            "torchair",
            CompilerConfig=lambda: types.SimpleNamespace(experimental_config=types.SimpleNamespace()),
            get_npu_backend=get_npu_backend,
            inference=_module("inference", cache_compile=cache_compile),
            scope=_module("scope", **scopes),
            ops=_module("ops", **{ATTENTION: _operators().ge_attention}),
        )

    def _cached(self, func, cache_dir, **settings):
        assert isinstance(func, types.MethodType)
        assert isinstance(func.__self__, torch.nn.Module)
        self.cache_keys.append((cache_dir, str(func.__self__), func.__name__))
        return torch.compile(func, fullgraph=True, **settings)


class _Marker:
    def __init__(self, *words):
        self._words = list(words)

    def __enter__(self):
        torch.ops.npu_double.mark(self._words)

    def __exit__(self, *error):
        torch.ops.npu_double.mark(["end"])


def super_kernel(scope, options=""):
    return _Marker("super_kernel", scope or "", options)  # Options of None reach the list of strings, and fail.


def npu_stream_switch(stream_tag, stream_priority=0, enable_inner_parallel=True):
    return _Marker("stream", stream_tag, str(stream_priority))


def limit_core_num(op_aicore_num, op_vectorcore_num):
    return _Marker("cores", str(op_aicore_num), str(op_vectorcore_num))


def npu_wait_tensor(self, dependency):
    torch.ops.npu_double.mark(["wait_tensor"])
    return self.clone()


def _mark(words):
    if torch._guards.TracingContext.try_get():
        return
    if words == ["wait_tensor"] and Double.active.running != "ge_graph":
        raise NotImplementedError("npu_wait_tensor exists only in a GE graph")
    Double.active.markers.append(" ".join(words).strip())


def _module(name, **attributes):
    module = types.ModuleType(name)
    vars(module).update(attributes)
    return module


def _npugraph_ex(graph, inputs, options=None):
    assert set(options or ()) <= wheel.options("dynamo/npugraph_ex/configs/compiler_config.py")
    return Double.active.compiled("npugraph_ex", options, graph)


@functools.cache
def _register_npugraph_ex():
    torch._dynamo.register_backend(_npugraph_ex, "npugraph_ex")


def _compile_without_tracing(function, *, backend, fullgraph, dynamic, **options):
    def traced(*arguments):
        with mock.patch.object(torch.compiler, "is_compiling", return_value=True):
            return function(*arguments)

    return {"npugraph_ex": _npugraph_ex}.get(backend, backend)(traced, [], **options)


_LIBRARY = torch.library.Library("npu_double", "DEF")


@functools.cache
def _operators():
    schemas = {name: wheel.schema(name) for name in OPERATORS}
    schemas["ge_attention"] = wheel.ge_schema(ATTENTION).replace(ATTENTION, "ge_attention")
    for name, schema in schemas.items():
        _LIBRARY.define(schema)
        real_name = ATTENTION if name == "ge_attention" else name
        meta = None if name in _NO_META_KERNEL else wheel.meta_kernels()[real_name]
        declared = getattr(torch.ops.npu_double, name).default._schema
        _LIBRARY.impl(name, functools.partial(_call, name, declared, OPERATORS[real_name], meta), "CPU")
        if meta:
            _LIBRARY.impl(name, meta, "Meta")
    _LIBRARY.define("mark(str[] words) -> ()")
    _LIBRARY.impl("mark", _mark, "CompositeExplicitAutograd")
    for operator in (torch.ops.npu_double.mark, torch.ops.npu_double.npu_prefetch):
        torch.fx.node.has_side_effect(operator)
    return torch.ops.npu_double


def _call(name, schema, kernel, meta, *args, **kwargs):
    double = Double.active
    double.calls[name] += 1
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    values = {argument.name: argument.default_value for argument in schema.arguments} | given
    modelled = inspect.signature(kernel).parameters
    for argument in schema.arguments:
        assert argument.name in modelled or values[argument.name] == argument.default_value, argument.name
    assert all(leaf.numel() for leaf in pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor))
    if name in (ATTENTION, "ge_attention"):
        assert (name == "ge_attention") == (double.running == "ge_graph"), "a GE graph, alone, takes tensor lengths"
        double.layouts.add((values["input_layout"], values["block_table"] is not None))
    if name == "npu_rotary_mul" and double.running == "ge_graph":
        assert values["self"].shape[-1] % 64 == 0, "GE's RotaryMul"
    if name == "npu_prefetch" and double.running:
        assert values["dependency"] is not None
    if name == "npu_format_cast":
        assert double.torch_npu.npu.config.allow_internal_format
    result = kernel(**{parameter: values[parameter] for parameter in modelled})
    if meta:
        meta_args, meta_kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        assert _kinds(result) == _kinds(meta(*meta_args, **meta_kwargs)), f"{name} and its meta kernel disagree"
    return result


def _kinds(result):
    return [(leaf.shape, leaf.dtype) for leaf in pytree.tree_leaves(result) if leaf is not None]
