"""Reads schemas, meta kernels and signatures out of the torch-npu wheel, which cannot be imported without CANN."""

import ast
import functools
import math
import os
import re
import types
import warnings
import zipfile

import torch

from npu.tests.backends.ascend import wheel_file


@functools.cache
def text(name):
    with zipfile.ZipFile(wheel_file.path()) as wheel:
        return wheel.read(f"torch_npu/{name}").decode()


def schema(operator):
    (found,) = set(re.findall(rf"func: ({operator}\(.*)", text("csrc/aten/npu_native_functions_by_codegen.yaml")))
    return found


def ge_schema(operator):
    """Of torchair's own form of an operator."""
    tree = ast.parse(text(f"dynamo/torchair/ops/_{operator}.py"))
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return " ".join(next(each for each in strings if each.strip().startswith(f"{operator}(Tensor")).split())


@functools.cache
def meta_kernels():
    """By operator. The file's imports and registrations are left out, since it would replace some of torch's own."""
    kernels = {}
    dtypes = {"int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293}
    names = {
        "torch_npu": types.SimpleNamespace(**dtypes, float4_e2m1fn_x2=296, float4_e1m2fn_x2=297),
        "ErrCode": types.SimpleNamespace(**dict.fromkeys(["PARAM", "TYPE", "VALUE", "NOT_SUPPORT"], "")),
        "ops_error": str,
        "get_cann_version": lambda *_: "8.5.0",
        "get_soc_version": lambda: 220,  # An A2.
        "Library": lambda *_: None,
        "impl": lambda _, name: lambda kernel: kernels.setdefault(name, kernel),
    }
    tree = ast.parse(text("op_plugin/meta/_meta_registrations.py"))
    tree.body = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr)]
    names |= {module.__name__: module for module in (math, os, torch, warnings)}
    exec(compile(tree, "_meta_registrations.py", "exec"), names)
    return kernels


def parameters(file, function):
    """The names of a function's parameters, in order."""
    nodes = ast.walk(ast.parse(text(file)))
    arguments = next(node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == function).args
    return [argument.arg for argument in arguments.args + arguments.kwonlyargs]


def options(file):
    """The attributes of the configuration classes in a file."""
    return set(re.findall(r"self\.(\w+) = ", text(file)))
