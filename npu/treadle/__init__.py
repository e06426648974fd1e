"""Treadle's inference runtime. The names in `__all__` are its public interface; docs/python.md describes them."""

from typing import TYPE_CHECKING, Any

from treadle.config.sampling import Sampling
from treadle.runtime.outputs import Output, Piece
from treadle_common.errors import UserError

if TYPE_CHECKING:
    from treadle.runtime.llm import LLM

__all__ = ["LLM", "Output", "Piece", "Sampling", "UserError"]


def __getattr__(name: str) -> Any:
    # LLM imports torch, which `treadle --help` and a mistyped flag should not wait for.
    if name == "LLM":
        from treadle.runtime.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
