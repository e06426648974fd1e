"""The grammar of a whole reply: reasoning and text are free, and a call is held to its tool's schema."""

import functools
from typing import Any

from treadle.engine.sampling.value_rules import ANY, SPACE, Rules, ValueRules, fixed, literal
from treadle.text.replies.syntax import CallSyntax, Edge, Parameters, Part, ReplyForm
from treadle.text.replies.values import parameters_of, untyped
from treadle.text.schemas import Schema, alternatives
from treadle_common.errors import UserError, located

ANSWER = "answer"
"""The name of the grammar that holds the text, if one does."""


def reply_grammar(form: ReplyForm) -> str:
    """In Lark's notation, over the reply's text with its special tokens spelt out."""
    rules = Rules()
    start = _forced(rules, form) if form.must_call or form.is_held else _free(rules, form, form.first)
    return "\n".join([f"start: {start}", *rules.lines])


def _free(rules: Rules, form: ReplyForm, part: Part) -> str:
    """The rest of a reply, which may end anywhere but in a call."""
    banned = [] if form.tools or part is Part.REASONING else [e.marker for e in form.call_edges() if not e.at_start]
    text = f"({ANY} & ~({ANY} ({' | '.join(map(literal, banned))}) {ANY}))" if banned else ANY

    def follow(edge: Edge) -> str:
        before = r"/[ \t\r\n]*/" if edge.at_start else text
        rest = _free(rules, form, edge.leads_to) if isinstance(edge.leads_to, Part) else _calls(rules, form, edge)
        return f"{rules.lazy(f'{before} {literal(edge.marker)}')} {rest}"

    def body() -> str:
        rules.lines.append(f"{part.name}: {text}")
        return " | ".join([*map(follow, form.edges(part)), part.name, '""'])

    return rules.named(part, body)


def _forced(rules: Rules, form: ReplyForm) -> str:
    """Reasoning may come first, and then a call or the held text must."""

    def marker(text: str) -> str:
        """Where the held text could start instead, a space must not commit the model to a marker."""
        return rules.lazy(r"/[ \n]{0,4}/ " * (not is_bare) + literal(text))

    def after(gap: str) -> str:
        answers = [] if form.must_call else [f"{'' if is_bare else marker(framing.text_opens[0])} @{ANSWER}"]
        return f"{literal(gap * is_bare)} ({' | '.join(calls + answers)})"

    framing = form.framing
    is_bare = form.is_held and not framing.text_opens
    if form.first is Part.TEXT:
        return f"@{ANSWER}"
    calls = [f"{marker(edge.marker)} {_calls(rules, form, edge)}" for edge in form.call_edges() if form.tools]
    if form.tools and not calls:
        raise UserError("this model's calls look like any JSON, so tools cannot go with a schema; leave one out")
    if not (framing.reasoning_close and (form.may_reason or form.first is Part.REASONING)):
        return after("")
    thought = f"{rules.lazy(f'{ANY} {literal(framing.reasoning_close)}')} {after(framing.after_reasoning)}"
    return thought if form.first is Part.REASONING else f"{marker(framing.reasoning_open)} {thought} | {after('')}"


def _calls(rules: Rules, form: ReplyForm, edge: Edge) -> str:
    """From after the marker to the end of the reply."""
    syntax = edge.leads_to
    assert isinstance(syntax, CallSyntax)
    arguments = {name: _arguments(rules, syntax, name, schema) for name, schema in form.tools.items()}
    call = rules.add(" | ".join(f"{fixed(syntax.after_name, name, name)} {each}" for name, each in arguments.items()))
    if edge.tool:  # The marker holds the name, and one character more.
        first = f"{fixed(syntax.after_name[1:], edge.tool)} {arguments[edge.tool]}"
    else:
        first = f"{fixed(syntax.opening.removeprefix(edge.marker))} {call}"
    more = f"({fixed(syntax.separator)} {call})*" if syntax.separator is not None and form.may_call_several else ""
    return rules.add(f"{first} {more} {fixed(syntax.closing + ' ')}")


def _arguments(rules: Rules, syntax: CallSyntax, name: str, schema: Schema) -> str:
    values = ValueRules(rules, syntax.notation, schema)
    with located(f"the tool {name}"):
        if not (form := syntax.parameters):
            return values.value(schema | {"type": "object"})
        pair = functools.partial(_parameter, values, form, schema)
        options = [values.members(each, fixed(form.first), fixed(form.between), pair) for each in parameters_of(schema)]
        return rules.add(" | ".join(each or '""' for each in options))


def _parameter(values: ValueRules, form: Parameters, root: Schema, key: str | None, schema: Any) -> str:
    def head(*after_keys: str) -> str:
        name = "/[A-Za-z0-9_][A-Za-z0-9_.-]*/" * (key is None)
        return f"{name} ({' | '.join(fixed(text, after=key or '') for text in after_keys)})"

    def typed(value: str) -> str:
        return f"{head(*form.after_key)} {SPACE if form.raw else ''} {value} {fixed(form.after_value)}"

    kinds = untyped(schema, root)
    if not (form.raw and kinds.strings):
        return typed(values.value(schema))
    if form.raw.after_key in form.after_key:
        text = values.raw(form.raw, kinds.strings, kinds.scalars, "".join(kinds.containers))
        others = [each for found in kinds.containers.values() for each in found]
    else:  # The tag tells the type.
        text = values.raw(form.raw, kinds.strings)
        others = [each for each in alternatives(schema, root) if each["type"] != "string"]
    return " | ".join([f"{head(form.raw.after_key)} {text}", *([typed(values.one_of(others))] if others else [])])
