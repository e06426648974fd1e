"""The backend for NVIDIA GPUs: Triton kernels, cuBLAS and CUDA graphs. See docs/cuda.md."""

import importlib.util

from treadle_common.errors import UserError

if importlib.util.find_spec("triton") is None:
    raise UserError("the cuda backend needs Triton, which comes with a CUDA build of torch; or use --backend reference")
