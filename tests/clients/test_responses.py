"""The real OpenAI SDK's `responses` against SmolLM2."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from dialects import RESPONSES, named_events

QUESTION = {"model": "smollm2", "input": "What is the capital of France?", "temperature": 0, "max_output_tokens": 40}


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Lima"]


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0).responses


def test_a_response_is_alike_whole_and_streamed_and_fits_the_sdks_types(smollm2):
    request = QUESTION | {"instructions": "Be brief.", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    whole = sdk(smollm2).create(**request)
    assert "Paris" in whole.output_text and whole.instructions == "Be brief."
    with sdk(smollm2).stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert len(deltas) > 3 and "".join(deltas) == streamed.output_text == whole.output_text
    scores = whole.output[0].content[0].logprobs
    assert streamed.output[0].content[0].logprobs == scores and len(scores) == whole.usage.output_tokens
    openai.types.responses.Response.model_validate(smollm2.answer(RESPONSES, **request))


def test_structured_output_parses_whole_and_streamed(smollm2):
    assert sdk(smollm2).parse(**QUESTION, text_format=Capital).output_parsed == Capital(city="Paris")
    with sdk(smollm2).stream(**QUESTION, text_format=Capital) as stream:
        assert stream.get_final_response().output_parsed == Capital(city="Paris")


def test_a_tool_call_makes_a_round_trip(smollm2):
    items = [{"role": "user", "content": "How warm is it in Oslo?"}]
    request = QUESTION | {"input": items, "tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    with sdk(smollm2).stream(**request, tool_choice={"type": "function", "name": "weather"}) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, call.parsed_arguments) == ("weather", Weather(city="Oslo"))

    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "It is 17 degrees in Oslo."}]
    assert "17" in sdk(smollm2).parse(**request, tool_choice="none").output_text


def test_reasoning_is_an_item_that_is_counted_and_can_be_sent_back(thinker):
    request = {"model": "llama", "input": "a", "max_output_tokens": 3, "extra_body": {"logit_bias": {64: 100}}}
    response = sdk(thinker).create(**request)
    (thought,) = response.output
    assert (thought.content[0].text, response.usage.output_tokens_details.reasoning_tokens) == ("aaa", 3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert sdk(thinker).create(**request, reasoning={"effort": "none"}).output_text == "aaa"

    def length(*earlier):
        items = [*earlier, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
        return sdk(thinker).create(**request | {"input": items}).usage.input_tokens

    sealed = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
    assert length(thought) > length() == length(sealed, {"type": "web_search_call", "id": "ws_1"})


def test_an_agents_kinds_of_tool_are_called_by_their_own_names(smollm2):
    function = {"type": "function", "name": "now", "strict": False, "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "namespace", "name": "clock", "description": "Time.", "tools": [function]}]
    tools += [{"type": "custom", "name": "say", "description": "Says one word."}, {"type": "web_search"}]
    request = QUESTION | {"tools": tools, "store": False, "reasoning": {"summary": "auto"}, "max_output_tokens": 80}
    request |= {"include": ["reasoning.encrypted_content"], "client_metadata": {"turn": "1"}}

    chosen = {"type": "function", "namespace": "clock", "name": "now"}
    (call,) = smollm2.answer(RESPONSES, **request, tool_choice=chosen)["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("clock", "now", {})

    events = named_events(
        smollm2.post(RESPONSES, **request, tool_choice={"type": "custom", "name": "say"}, stream=True)
    )
    (said,) = events[-1]["response"]["output"]
    assert said["type"] == "custom_tool_call" and not said["input"].startswith("{")
    assert [it["delta"] for it in events if it["type"] == "response.custom_tool_call_input.delta"] == [said["input"]]

    outputs = [{"type": f"{it['type']}_output", "call_id": it["call_id"], "output": "done"} for it in (call, said)]
    smollm2.answer(RESPONSES, **request | {"input": [call, said, *outputs], "max_output_tokens": 1})


def test_tools_that_an_item_adds_are_offered_like_the_others(tiny):
    tools, said = [{"type": "function", "name": "now", "defer_loading": True}], {"role": "user", "content": "a"}
    request = {"max_output_tokens": 1, "reasoning": {"mode": "standard"}}
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    plain, listed, inline = (
        tiny.answer(RESPONSES, **request, **fields)["usage"]["input_tokens"]
        for fields in ({"input": [said]}, {"input": [said], "tools": tools}, {"input": [added, said]})
    )
    assert plain < listed == inline


MISSPELT = {"type": "json_schema", "json_schema": {"name": "x", "shema": {}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stateless"),
        ({"conversation": "conv_1"}, "conversation", "stateless"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "stateless"),
        ({"background": True}, "background", "not supported"),
        ({"tools": [{"type": "file_search", "vector_store_ids": []}]}, "tools[0].type", "no tools of its own"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "only text"),
        ({"tools": [{"type": "function", "name": "f", "paramters": {}}]}, "tools[0].paramters", "not a parameter"),
        ({"tools": [{"type": "namespace", "name": "n" * 65, "tools": []}]}, "tools[0].name", "64 bytes"),
        ({"text": {"format": MISSPELT}}, "text.format.json_schema", "no `schema`"),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1"),
        ({"reasoning": {"effort": "hihg"}}, "reasoning.effort", "one of"),
    ],
)
def test_what_it_cannot_do_is_a_400_that_says_so(tiny, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refused:
        sdk(tiny).create(**{"model": "llama", "input": "a"} | fields)
    assert refused.value.param == param and words in refused.value.message
