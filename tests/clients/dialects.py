"""One conversation in each dialect's fields, and each dialect's reply, whole or streamed, in one form."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from servers import CHAT, Reply, Server

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GENERATE = "/generate"
RUN = "/client/v4/accounts/a/ai/run/default"

Json = dict[str, Any]


@dataclass
class Said:
    """What a reply amounts to. A call is its name and its arguments' text."""

    text: str = ""
    reasoning: str = ""
    calls: list[list[str]] = field(default_factory=list)
    tokens: tuple[int, int] = (0, 0)  # of the prompt and of the reply

    def comparable(self) -> Any:
        return self.text, self.reasoning, [(name, as_object(text)) for name, text in self.calls], self.tokens


def as_object(arguments: str) -> Any:
    """As the dialects that have no text for arguments give them."""
    try:
        return json.loads(arguments)
    except ValueError:
        return {"invalid_json": arguments}


def functions(chat: Json) -> list[Json]:
    return [tool["function"] for tool in chat.get("tools", [])]


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def to_responses(chat: Json) -> Json:
    items: list[Json] = []
    for message in chat["messages"]:
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            items.append({"type": "function_call_output", "call_id": call_id, "output": text_of(message)})
            continue
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
        items.append({"role": message["role"], "content": [{"type": "input_text", "text": text_of(message)}]})
        items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message.get("tool_calls", [])]
    body = without(chat, "messages", "max_tokens", "response_format")
    body |= {"input": items, "max_output_tokens": chat["max_tokens"]}
    body["tools"] = [{"type": "function", **function} for function in functions(chat)]
    if isinstance(choice := chat.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function", **choice["function"]}
    if wanted := chat.get("response_format"):
        body["text"] = {"format": {"type": wanted["type"], **wanted.get("json_schema", {})}}
    return body


def to_messages(chat: Json) -> Json:
    turns = []
    for message in chat["messages"]:
        blocks: list[Json] = [{"type": "text", "text": text_of(message)}]
        if message["role"] == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": blocks}]
        if thought := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": ""})
        for call in message.get("tool_calls", []):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        turns.append({"role": "user" if message["role"] == "tool" else message["role"], "content": blocks})
    body = without(chat, "stop", "response_format", "tool_choice", "parallel_tool_calls")
    body |= {"stop_sequences": chat.get("stop"), "continue_final_message": chat.get("continue_final_message", False)}
    if turns[0]["role"] == "system" and len(turns) > 1 and text_of(turns[0]):
        body["system"] = turns.pop(0)["content"]
    tools = [without(function, "parameters") | {"input_schema": function["parameters"]} for function in functions(chat)]
    choice = chat.get("tool_choice", "auto")
    own = {"type": "tool", **choice["function"]} if isinstance(choice, dict) else {"type": choice}
    own |= {"type": "any"} if choice == "required" else {}
    body["tool_choice"] = own | {"disable_parallel_tool_use": not chat.get("parallel_tool_calls", True)}
    if wanted := chat.get("response_format"):
        body["output_config"] = {"format": {"type": wanted["type"], **wanted.get("json_schema", {})}}
    return body | {"messages": turns, "tools": tools}


def to_generate(completion: Json) -> Json:
    """From a text completion, since it has no conversations."""
    names = {"max_tokens": "max_new_tokens", "seed": "sampling_seed", "min_tokens": "min_new_tokens"}
    own = ("model", "prompt", "cache_salt", "echo", "logprobs", "prompt_logprobs", "return_token_ids", "priority")
    prompt, top = completion["prompt"], completion.get("logprobs")
    return {
        "text" if isinstance(prompt, str) or isinstance(prompt[0], str) else "input_ids": prompt,
        "sampling_params": {names.get(name, name): value for name, value in without(completion, *own).items()},
        "return_logprob": top is not None,
        "top_logprobs_num": top,
        "logprob_start_len": 0 if completion.get("echo") else -1,
    }


def named_events(reply: Reply) -> list[Json]:
    """The events of a stream in which each has its type as its name, and nothing follows the last."""
    events = []
    for block in filter(None, reply.body.split(b"\n\n")):
        name, data = block.split(b"\n")
        events.append(json.loads(data.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events


def from_chat(reply: Reply, streamed: bool) -> Said:
    """Also Workers AI's, which is either that or its own."""
    said = Said()
    for piece in reply.events() if streamed else [reply.json().get("result") or reply.json()]:
        assert "error" not in piece and "errors" not in piece, piece
        if usage := piece.get("usage"):
            said.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        if "choices" not in piece:
            said.text += piece["response"]
            said.calls += [[call["name"], json.dumps(call["arguments"])] for call in piece.get("tool_calls", [])]
        for choice in piece.get("choices", []):
            message = choice.get("message") or choice["delta"]
            said.text += message.get("content") or ""
            said.reasoning += message.get("reasoning_content", "")
            for call in message.get("tool_calls", []):
                said.calls += [[call["function"]["name"], ""]] if "id" in call else []
                said.calls[call.get("index", -1)][1] += call["function"]["arguments"]
    return said


def from_response(response: Json) -> Said:
    said = Said(tokens=(response["usage"]["input_tokens"], response["usage"]["output_tokens"]))
    for item in response["output"]:
        text = "".join(part["text"] for part in item.get("content", []))
        said.text += text if item["type"] == "message" else ""
        said.reasoning += text if item["type"] == "reasoning" else ""
        said.calls += [[item["name"], item["arguments"]]] if item["type"] == "function_call" else []
    return said


def from_responses(reply: Reply, streamed: bool) -> Said:
    """A stream's deltas must add up to its items, and those to its last event."""
    if not streamed:
        return from_response(reply.json())
    events = named_events(reply)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert events[-1]["type"] == f"response.{final['status']}"
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    for index, item in enumerate(final["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert own[0]["type"] == "response.output_item.added" and own[0]["item"]["id"] == item["id"]
        whole = item["content"][0]["text"] if "content" in item else item["arguments"]
        assert "".join(event.get("delta", "") for event in own) == whole
    return from_response(final)


def from_messages(reply: Reply, streamed: bool) -> Said:
    if streamed:
        start, *events, end, stop = [event for event in named_events(reply) if event["type"] != "ping"]
        assert [it["type"] for it in (start, end, stop)] == ["message_start", "message_delta", "message_stop"]
        blocks, usage, is_open = [], end["usage"], False
        for event in events:
            assert is_open != (event["type"] == "content_block_start")
            is_open = event["type"] != "content_block_stop"
            blocks += [event["content_block"]] if "content_block" in event else []
            assert event["index"] == len(blocks) - 1
            for name, more in without(event.get("delta", {}), "type").items():
                blocks[-1][name] = blocks[-1].get(name, "") + more
        assert not is_open
    else:
        blocks, usage = reply.json()["content"], reply.json()["usage"]
    said = Said(tokens=(usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]))
    for block in blocks:
        said.text += block.get("text", "")
        said.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            said.calls.append([block["name"], block.get("partial_json") or json.dumps(block["input"])])
    return said


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable[[Json], Json]  # from a chat completion's
    read: Callable[[Reply, bool], Said]

    def post(self, server: Server, chat: Json, **more: Any) -> Reply:
        return server.post(self.path, **self.body(chat) | more)

    def ask(self, server: Server, chat: Json, stream: bool = False) -> Said:
        reply = self.post(server, chat, stream=stream, stream_options={"include_usage": True})
        assert reply.status == 200, reply.body
        return self.read(reply, stream)


CONVERSING = {
    "chat": Dialect(CHAT, dict, from_chat),
    "responses": Dialect(RESPONSES, to_responses, from_responses),
    "messages": Dialect(MESSAGES, to_messages, from_messages),
    "workers_ai": Dialect(RUN, dict, from_chat),
}
