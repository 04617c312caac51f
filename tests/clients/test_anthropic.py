"""The real Anthropic SDK against SmolLM2."""

from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from dialects import MESSAGES

GREEDY = {"model": "smollm2", "max_tokens": 40, "extra_body": {"temperature": 0}}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "The weather in a city.", "input_schema": CITY}]


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


def sdk(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)


def test_a_message_is_alike_whole_and_streamed_and_was_counted_rightly(smollm2):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    messages, asked = sdk(smollm2).messages, {"system": system, "messages": QUESTION}
    whole = messages.create(**GREEDY, **asked)
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn" and whole._request_id
    with messages.stream(**GREEDY, **asked) as stream:
        pieces, streamed = list(stream.text_stream), stream.get_final_message()
    assert len(pieces) > 3 and "".join(pieces) == streamed.content[0].text == whole.content[0].text

    usage, counted = streamed.usage, messages.count_tokens(model="smollm2", **asked).input_tokens
    assert usage.cache_read_input_tokens == 16 and usage.input_tokens + 16 == counted
    assert messages.count_tokens(model="smollm2", **asked, tools=TOOLS).input_tokens > counted
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=1;"}
    assert messages.count_tokens(model="smollm2", system=[header, *system], messages=QUESTION).input_tokens == counted
    anthropic.types.Message.model_validate(smollm2.answer(MESSAGES, max_tokens=1, temperature=0, **asked))


def test_structured_output_parses_whole_and_streamed(smollm2):
    messages, request = sdk(smollm2).messages, GREEDY | {"messages": QUESTION, "output_format": Capital}
    assert messages.parse(**request).parsed_output == Capital(city="Paris")
    with messages.stream(**request) as stream:
        assert stream.get_final_message().parsed_output == Capital(city="Paris")


def test_a_tool_call_makes_a_round_trip(smollm2):
    turns = [{"role": "user", "content": "How warm is it in Oslo?"}]
    messages, request = sdk(smollm2).messages, GREEDY | {"messages": turns, "tools": TOOLS}
    whole = messages.create(**request, tool_choice={"type": "tool", "name": "weather"})
    with messages.stream(**request, tool_choice={"type": "any", "disable_parallel_tool_use": True}) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        (call,) = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is 17 degrees in Oslo."}
    turns += [{"role": "assistant", "content": streamed.content}, {"role": "user", "content": [result]}]
    assert "17" in messages.create(**request, tool_choice={"type": "none"}).content[0].text


def test_a_last_turn_of_the_assistants_is_continued(smollm2):
    begun = {"role": "assistant", "content": "The capital of France is"}
    assert sdk(smollm2).messages.create(**GREEDY, messages=[*QUESTION, begun]).content[0].text.startswith(" Paris")


def test_each_way_to_stop_has_its_reason(tiny):
    def stop(content="a", **fields):
        request = {"model": "llama", "max_tokens": 4, "extra_body": {"logit_bias": {64: 100}}} | fields  # "a"
        with sdk(tiny).messages.stream(**request, messages=[{"role": "user", "content": content}]) as stream:
            message = stream.get_final_message()
        return message.stop_reason, message.stop_sequence

    assert stop() == ("max_tokens", None)
    assert stop(stop_sequences=["b", "aaa"]) == ("stop_sequence", "aaa")
    assert stop("\0" * 990, max_tokens=32_000) == ("model_context_window_exceeded", None)


def test_thinking_is_a_block_that_can_be_turned_off_and_sent_back(thinker):
    messages = sdk(thinker).messages
    request = {"model": "llama", "max_tokens": 3, "messages": QUESTION, "extra_body": {"logit_bias": {64: 100}}}
    with messages.stream(**request, thinking={"type": "enabled", "budget_tokens": 1024}) as stream:
        (thought,) = stream.get_final_message().content
    assert thought.thinking == "aaa" and thought.signature
    assert messages.create(**request, thinking={"type": "disabled"}).content[0].text == "aaa"

    def length(*blocks):
        turn = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "b"}]}
        return messages.count_tokens(model="llama", messages=[*QUESTION, turn, *QUESTION]).input_tokens

    assert length(thought) > length() == length({"type": "redacted_thinking", "data": "EmwK"})


def test_what_an_agent_sends_unasked_changes_nothing(tiny):
    request = {"messages": QUESTION, "max_tokens": 8, "temperature": 0}
    hints = {"metadata": {"user_id": "u"}, "thinking": {"type": "adaptive", "display": "omitted"}}
    hints |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    hinted = tiny.answer(MESSAGES + "?beta=true", **request, **hints, output_config={"effort": "high"})
    assert hinted["content"] == tiny.answer(MESSAGES, **request)["content"]
    assert tiny.post(MESSAGES, **request, context_management={"edits": [{"type": "clear_tool_uses"}]}).status == 400


def test_the_model_is_shown_a_tools_examples_and_its_failure(tiny):
    def length(tool, result):
        turn = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "x"} | result]}
        return sdk(tiny).messages.count_tokens(model="llama", messages=[turn], tools=[TOOLS[0] | tool]).input_tokens

    plain = length({}, {})
    assert length({"defer_loading": True}, {"is_error": False}) == plain
    assert length({}, {"is_error": True}) > plain < length({"input_examples": [{"city": "Oslo"}]}, {})
    with pytest.raises(anthropic.BadRequestError, match="input_schmea"):
        length({"input_schmea": {}}, {})


def test_errors_become_the_sdks_exceptions_and_models_are_listed(tiny):
    client, request = sdk(tiny), {"model": "llama", "max_tokens": 1, "messages": QUESTION}
    assert ("llama", 1024) in [(model.id, model.max_input_tokens) for model in client.models.list()]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1024 maximum"):
        client.messages.create(**request | {"system": "word " * 1100}, stream=True)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**request | {"model": "another"})
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(**request)
