"""The real Cloudflare SDK against SmolLM2."""

import json
from typing import Any

import cloudflare
import openai
import pytest

from servers import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the SDK sends its slash as %2F
QUESTION = "What is the capital of France?"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
def client(smollm2: Server) -> cloudflare.Cloudflare:
    base_url = f"{smollm2.url}/client/v4"
    return cloudflare.Cloudflare(base_url=base_url, api_token=smollm2.key, max_retries=0)


def run(client: cloudflare.Cloudflare, model: str = MODEL, **request: Any) -> Any:
    result: Any = client.ai.run(model, account_id="account", temperature=0, **request)
    return result if isinstance(result, dict) else result.to_dict(warnings=False)


def events(client: cloudflare.Cloudflare, **request: Any) -> list[Any]:
    streaming = client.ai.with_streaming_response
    with streaming.run(MODEL, account_id="account", temperature=0, stream=True, **request) as reply:
        *data, last = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
    assert last == "[DONE]"
    return [json.loads(event) for event in data]


def test_a_prompt_is_a_users_message_unless_it_is_raw(client: cloudflare.Cloudflare) -> None:
    prompted = run(client, prompt=QUESTION, max_tokens=12)
    chatted = run(client, messages=[{"role": "user", "content": QUESTION}], max_tokens=12)
    assert "Paris" in prompted["response"]
    assert prompted["response"] == chatted["response"]
    assert run(client, prompt=QUESTION, raw=True, max_tokens=1)["usage"]["prompt_tokens"] == 7


def test_a_stream_has_the_same_text_and_ends_with_the_usage(client: cloudflare.Cloudflare) -> None:
    whole = run(client, prompt=QUESTION, max_tokens=12)
    *pieces, last = events(client, prompt=QUESTION, max_tokens=12)
    assert "".join(piece["response"] for piece in pieces) == whole["response"]
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert len({len(piece["response"]) for piece in pieces}) > 1
    assert len({len(json.dumps(piece)) for piece in pieces}) == 1


def test_structured_output_is_an_object(client: cloudflare.Cloudflare) -> None:
    wanted = {"type": "json_schema", "json_schema": CITY}
    assert run(client, prompt=QUESTION, response_format=wanted)["response"] == {"city": "Paris"}
    streamed = events(client, prompt=QUESTION, response_format=wanted)
    assert json.loads("".join(event["response"] for event in streamed)) == {"city": "Paris"}


def test_a_tool_call_makes_a_round_trip(client: cloudflare.Cloudflare) -> None:
    messages: list[Any] = [{"role": "user", "content": "How warm is it in Oslo?"}]
    tools = [{"name": "weather", "description": "The weather in a city.", "parameters": CITY}]
    request: dict[str, Any] = {"messages": messages, "tools": tools}
    once = {"tool_choice": "required", "parallel_tool_calls": False}

    calls = run(client, **request, extra_body=once)["tool_calls"]
    assert calls == [{"name": "weather", "arguments": {"city": "Oslo"}}]
    streamed = events(client, **request, extra_body=once)
    assert [call for event in streamed for call in event.get("tool_calls", [])] == calls

    messages.append({"role": "assistant", "content": "", "tool_calls": calls})
    messages.append({"role": "tool", "name": "weather", "content": "It is 17 degrees in Oslo."})
    assert "17" in run(client, messages=messages, max_tokens=40)["response"]


def test_errors_carry_cloudflares_codes(client: cloudflare.Cloudflare) -> None:
    stranger = client.with_options(api_token="wrong")
    cases: list[tuple[cloudflare.Cloudflare, dict[str, Any], int, int]] = [
        (client, {"model": "@cf/no/such-model"}, 400, 5007),
        (client, {"top_p": 2}, 400, 5004),
        (client, {"max_tokens": 9000}, 413, 5021),
        (stranger, {}, 401, 10000),
    ]
    for caller, request, status, code in cases:
        with pytest.raises(cloudflare.APIStatusError) as refused:
            run(caller, prompt=QUESTION, **request)
        assert (refused.value.status_code, refused.value.errors[0].code) == (status, code)


def test_openais_routes_answer_under_the_account(smollm2: Server) -> None:
    base_url = f"{smollm2.url}/client/v4/accounts/account/ai/v1"
    client = openai.OpenAI(base_url=base_url, api_key=smollm2.key, max_retries=0)
    messages: Any = [{"role": "user", "content": QUESTION}]
    reply = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=12, temperature=0)
    assert "Paris" in (reply.choices[0].message.content or "")
