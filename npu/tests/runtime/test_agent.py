"""A whole agent's loop on a real model that makes real calls."""

import pytest

from npu.tests.chats import tool
from treadle import LLM, Sampling

pytestmark = pytest.mark.slow

TOOLS = [
    tool("get_weather", ["city"], city={"type": "string", "description": "The city whose weather is wanted."}),
    tool("get_stock_price", ["ticker"], ticker={"type": "string", "description": "The company's ticker symbol."}),
]
SAMPLING = Sampling(max_new_tokens=80)


@pytest.fixture(scope="module")
def llm():
    return LLM("ibm-granite/granite-3.1-1b-a400m-instruct", max_context=1024)


def test_the_model_calls_a_tool_and_answers_from_its_result(llm):
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    (first,) = llm.chat([messages], SAMPLING, tools=TOOLS)
    (call,) = first.tool_calls
    assert (call.name, call.arguments, first.text) == ("get_weather", {"city": "Boston"}, "")
    asked = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    messages.append({"role": "assistant", "tool_calls": [asked]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "sunny"}'})
    (second,) = llm.chat([messages], SAMPLING, tools=TOOLS)
    assert "23" in second.text
    assert not second.tool_calls
    assert second.cached_tokens > first.prompt_tokens - 16


def test_parallel_calls(llm):
    messages = [{"role": "user", "content": "Get the weather in Boston and the weather in Paris."}]
    (output,) = llm.chat([messages], SAMPLING, tools=TOOLS)
    assert [call.arguments for call in output.tool_calls] == [{"city": "Boston"}, {"city": "Paris"}]


def test_the_tool_choice_overrules_the_model(llm):
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    (forced,) = llm.chat([messages], SAMPLING, tools=TOOLS, tool_choice="get_stock_price")
    assert [(call.name, list(call.arguments)) for call in forced.tool_calls] == [("get_stock_price", ["ticker"])]
    (forbidden,) = llm.chat([messages], Sampling(max_new_tokens=12), tools=TOOLS, tool_choice="none")
    assert forbidden.text
    assert not forbidden.tool_calls
