"""The real OpenAI SDK against SmolLM2."""

import json
from typing import Any, Literal

import openai
import pytest
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel

from servers import Server

MODEL = "smollm2"
QUESTION: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    coastal: bool


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Lima"]


@pytest.fixture
def client(smollm2: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{smollm2.url}/v1", api_key=smollm2.key, max_retries=0)


def test_models_are_listed_and_retrieved(client: openai.OpenAI) -> None:
    names = [model.id for model in client.models.list()]
    assert MODEL in names
    assert [client.models.retrieve(name).id for name in names] == names


def test_a_chat_is_answered_alike_whole_and_streamed(client: openai.OpenAI) -> None:
    request: dict[str, Any] = {"model": MODEL, "messages": QUESTION, "max_tokens": 12}
    request |= {"temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    assert "Paris" in whole.choices[0].message.content

    options: Any = {"include_usage": True}
    with client.chat.completions.stream(**request, stream_options=options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].logprobs is not None and streamed.usage is not None
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's view of this route
def test_each_prompt_of_a_list_is_completed_as_it_is_alone(client: openai.OpenAI) -> None:
    request: dict[str, Any] = {"model": MODEL, "n": 2, "seed": 7, "max_tokens": 6}
    prompts = ["Once upon a time", "def add("]
    together = [c.text for c in client.completions.create(prompt=prompts, **request).choices]
    alone = [client.completions.create(prompt=prompt, **request) for prompt in prompts]
    assert together == [choice.text for reply in alone for choice in reply.choices]
    assert len(set(together)) == 4

    streamed = [""] * 4
    for chunk in client.completions.create(prompt=prompts, stream=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == together


def test_structured_output_parses_whole_and_streamed(client: openai.OpenAI) -> None:
    request: dict[str, Any] = {"model": MODEL, "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.parse(**request, response_format=Capital)
    assert isinstance(whole.choices[0].message.parsed, Capital)
    with client.chat.completions.stream(**request, response_format=Capital) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.parsed == whole.choices[0].message.parsed


def test_a_tool_call_makes_a_round_trip(client: openai.OpenAI) -> None:
    messages: list[Any] = [{"role": "user", "content": "How warm is it in Oslo?"}]
    request: dict[str, Any] = {"model": MODEL, "messages": messages, "temperature": 0}
    request["tools"] = [openai.pydantic_function_tool(Weather, name="weather")]
    named: Any = {"type": "function", "function": {"name": "weather"}}

    choice = client.chat.completions.create(**request, tool_choice=named).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})

    once: dict[str, Any] = {"tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**request, **once) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls or []
    assert streamed.function.parsed_arguments == Weather(city="Oslo")
    assert streamed.id != call.id

    result = "It is 17 degrees in Oslo."
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = client.chat.completions.create(**request, tool_choice="none", max_tokens=40)
    assert "17" in answer.choices[0].message.content


def test_errors_become_the_sdks_exceptions(client: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=9000, stream=True)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "messages")
    assert "9000" in refused.value.message and "8192" in refused.value.message

    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="another", messages=QUESTION)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(model=MODEL, messages=QUESTION)
