"""Huawei Ascend NPUs, through torch_npu. Every module here can be imported without it."""
