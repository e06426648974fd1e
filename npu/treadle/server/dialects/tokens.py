"""The bodies of /tokenize and /detokenize, as vLLM and lm-eval know them."""

from pydantic import Field

from treadle.server.dialects.bodies import Body
from treadle.server.dialects.chat import ChatPrompt


class Tokenize(ChatPrompt):
    prompt: str | None = None
    add_special_tokens: bool = True


class Detokenize(Body):
    tokens: list[int] = Field(fail_fast=True)
