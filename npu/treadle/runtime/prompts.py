"""From what a user gives, which is text, token ids or a conversation, to token ids that the model can run."""

import functools
import itertools
import logging
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.config.adapters import OWN
from treadle.config.options import PathLike
from treadle.runtime.source import Source
from treadle.text.conversation import Conversation, Message
from treadle.text.tokenizer import eos_ids
from treadle_common.errors import UserError

if TYPE_CHECKING:
    from treadle.engine.sampling.grammar import Grammars
    from treadle.text.chat_format import ChatFormat
    from treadle.text.replies.syntax import ReplyForm

Prompt = str | Sequence[int]

_SLICE = 1 << 15  # Characters.
_TOKENS_A_CUT = 64  # Far more than cutting a text in two adds.


class TooLong(UserError):
    """A prompt does not fit the context."""


@dataclass(frozen=True)
class Turn:
    """The assistant's turn in a conversation."""

    token_ids: list[int]
    """The prompt."""
    form: "ReplyForm"


class Prompts:
    def __init__(
        self, source: Source, context: int, chat_template: PathLike | None = None, adapters: Iterable[str] = ()
    ) -> None:
        self.adapters = list(adapters)
        self.tokenizer = source.tokenizer()
        self.eos_ids = eos_ids(source.folder, self.tokenizer)
        self.context, self.vocabulary = context, source.spec.vocabulary
        self._source, self._template_file = source, None if chat_template is None else Path(chat_template).expanduser()
        self._chat_format = functools.cache(self._read_chat_format)
        if self._template_file:
            self._chat_format(False)  # A bad file is refused before the weights load.

    def adapter(self, name: str | None) -> int:
        """Its number, from 1. No name is the adapter of the model's own folder, or else 0."""
        if name and name not in self.adapters:
            raise UserError(
                f"there is no adapter {name!r}; --lora has named {', '.join(filter(None, self.adapters)) or 'none'}"
            )
        return self.adapters.index(name or OWN) + 1 if (name or OWN) in self.adapters else 0

    def token_ids(self, prompt: Prompt, name: str, room: int) -> list[int]:
        """Refuses, by `name`, a prompt that leaves less than `room` tokens of the context."""
        if isinstance(prompt, str):
            token_ids = self.encode(prompt, name) if prompt else []
        else:
            try:
                token_ids = [operator.index(token_id) for token_id in prompt]
            except TypeError as error:
                raise UserError(f"{name} must be text or a list of token ids: {error}") from error
        if not token_ids:
            raise UserError(f"{name} is empty")
        if len(token_ids) + room > self.context:
            raise TooLong(
                f"{name} has {len(token_ids)} tokens, and the context holds {self.context}"
                f"{', the answer included' if room else ''}; shorten it"
            )
        self.check_ids(token_ids, name)
        return token_ids

    def cut(self, prompt: Prompt, cap: int | None, keep_end: bool = False) -> Prompt:
        """A recipe's limit on a prompt. With `keep_end` the middle goes, so that a chat still asks for an answer."""
        if not cap or not isinstance(prompt, Sequence) or not prompt:
            return prompt
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt[: (cap + 2) * self._longest_token])
        if len(prompt) <= cap:
            return prompt
        logging.getLogger("treadle").warning("a prompt is cut to %d tokens, the recipe's input_truncated_len", cap)
        tail = cap // 2 * keep_end
        return [*prompt[: cap - tail], *prompt[len(prompt) - tail :]]

    def check_ids(self, token_ids: Sequence[int], name: str) -> None:
        if outside := [token_id for token_id in token_ids if not 0 <= token_id < self.vocabulary]:
            raise UserError(f"{name} has the token id {outside[0]}; the model's are 0 to {self.vocabulary - 1}")

    def encode(self, text: str, name: str, add_special_tokens: bool = True, must_fit: bool = True) -> list[int]:
        """Tokenising megabytes takes seconds and gigabytes, so text that is far too long is refused beforehand.

        Without `must_fit`, for a caller that counts or cuts, only what would not fit as the longest tokens is.
        """
        cannot_fit = len(text) > 16 * self.context and len(text) > self._longest_token * self.context
        if cannot_fit or (must_fit and self._overflows(text)):
            size = f"{len(text):,} characters, and the context holds {self.context} tokens"
            raise TooLong(f"{name} has {size}; shorten it")
        return self.tokenizer.encode(text, add_special_tokens)

    def chat(self, asked: Conversation | Sequence[Message], must_fit: bool = False) -> list[int]:
        """The prompt that asks for the assistant's next message, by the model's chat template."""
        return self.turn(asked if isinstance(asked, Conversation) else Conversation(asked), must_fit).token_ids

    def turn(self, conversation: Conversation, must_fit: bool = True) -> Turn:
        """That prompt, with what a `Decoding` needs to guide and read the reply."""
        text, form = self._chat_format(bool(conversation.tools) or conversation.has_calls).render(conversation)
        return Turn(self.encode(text, "the conversation", False, must_fit), form)

    def _overflows(self, text: str) -> bool:
        """Counts a long text a slice at a time, and stops once it is past the context."""
        starts = range(0, len(text), _SLICE) if len(text) > max(self.context, _SLICE) else ()
        parts = (text[start : start + _SLICE].encode(errors="replace").decode() for start in starts)
        counts = (len(self.tokenizer.encode(part, False)) - _TOKENS_A_CUT for part in parts)
        return any(total > self.context for total in itertools.accumulate(counts))

    @functools.cached_property
    def grammars(self) -> "Grammars":
        from treadle.engine.sampling.grammar import Grammars  # Few requests need llguidance.

        return Grammars(self.tokenizer, self.vocabulary, self.eos_ids)

    def _read_chat_format(self, for_tools: bool) -> "ChatFormat":
        from treadle.text.chat_format import ChatFormat  # Plain prompts need not wait for Jinja.

        if self._source.vocab_file:
            raise UserError("a chat template needs tokenizer.json, for its special tokens; give a plain prompt")
        return ChatFormat(self._source.folder, self._template_file, self.tokenizer, self.eos_ids, for_tools)

    @functools.cached_property
    def _longest_token(self) -> int:
        return self.tokenizer.longest_token()
