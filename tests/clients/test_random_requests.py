"""Seeded requests, well formed and not. The fixtures also fail if the server panics."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby
from random import Random
from typing import Any

import pytest

from dialects import CONVERSING, GENERATE, MESSAGES, RESPONSES, named_events, to_generate, without
from servers import CHAT, TEXT, Reply, Server

RUN = "/client/v4/accounts/a/ai/run/llama"
VOCABULARY = 403
WORDS = ["a", "the", " ", "\n", "é", "語", "🦀", '"', "\\", "\0", "\ufdd0", "<|im_end|>", "</think>"]
SCHEMAS = [
    {"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"]},
    {"type": "object", "properties": {"b": {"enum": [1, "é"]}}, "additionalProperties": False},
    {"type": "object", "properties": {"c": {"$ref": "#"}}, "additionalProperties": False},
]
# Values at the edges of types and ranges, or of the wrong kind.
ODD: list[Any] = [
    *(None, True, False, 0, 1, -1, 2, 21, 129, 403, 1024, 2**31, 2**32 - 1, 2**32, 2**64, -(2**63)),
    *(0.0, -0.0, 0.5, 16.0, 1e-46, 1e-38, 1e39, 1e308, "", "x", "1", "required", "x" * 2000),
    *([], [[]], [""], [None], [0, "a"], [[1], "a"], [2**32], {}, {"": {}}, {"1": 1e9}, {"01": 1, "1": 1}),
    *({"type": "text"}, {"$ref": "#"}, {"type": "string", "pattern": "(["}, {"function": None}),
]


def text(rng: Random, least: int = 0) -> str:
    return "".join(rng.choices(WORDS, k=rng.randint(least, 6)))


def some(rng: Random, **options: Callable[[], Any]) -> dict[str, Any]:
    return {name: make() for name, make in options.items() if rng.random() < 0.3}


def message(rng: Random) -> dict[str, Any]:
    role = rng.choice(["system", "developer", "user", "user", "assistant", "tool"])
    parts = [{"type": "text", "text": text(rng)} for _ in range(rng.randint(0, 2))]
    made: dict[str, Any] = {"role": role, "content": rng.choice([text(rng), parts])}
    if role == "assistant":
        call = {"id": "c", "function": {"name": "f", "arguments": json.dumps({"a": text(rng)})}}
        made |= some(rng, tool_calls=lambda: [call], reasoning_content=lambda: text(rng))
    return made | some(rng, name=lambda: text(rng))


def response_format(rng: Random) -> dict[str, Any]:
    wrapped = {"type": "json_schema", "json_schema": {"name": "s", "schema": rng.choice(SCHEMAS)}}
    return wrapped if rng.random() < 0.7 else {"type": rng.choice(["text", "json_object"])}


def form(rng: Random) -> dict[str, Any]:
    return rng.choice(
        [
            {"response_format": response_format(rng)},
            {"response_format": response_format(rng)},
            {"regex": r"[a-z é]{1,9}\d?"},
            {"structured_outputs": {"choice": ["a", "the 語"]}},
            {"ebnf": 'root ::= "a" | "(" root ")" [^x]'},
            {"guided_grammar": 'start: WORD ("," WORD)?\nWORD: /[a-c]+/'},
        ]
    )


def tools(rng: Random) -> dict[str, Any]:
    functions = [{"name": name, "parameters": rng.choice(SCHEMAS), "strict": rng.random() < 0.3} for name in "fg"]
    named = {"type": "function", "function": {"name": "g"}}
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": rng.choice(["auto", "none", "required", named]),
        "parallel_tool_calls": rng.random() < 0.5,
    }


def well_formed(rng: Random) -> tuple[str, dict[str, Any]]:
    path = rng.choice([TEXT, CHAT, CHAT, RUN])
    request = {"model": "llama", "seed": rng.getrandbits(64), "max_tokens": rng.randint(1, 24)}
    body: dict[str, Any] = request | some(
        rng,
        temperature=lambda: rng.choice([0, 1e-9, 0.7, 2]),
        top_p=lambda: rng.choice([0, 0.9, 1]),
        top_k=lambda: rng.choice([-1, 0, 1, 9, 999]),
        min_p=lambda: rng.choice([0, 0.1, 1]),
        presence_penalty=lambda: rng.uniform(-2, 2),
        frequency_penalty=lambda: rng.uniform(-2, 2),
        repetition_penalty=lambda: rng.uniform(0.5, 2),
        logit_bias=lambda: {rng.randrange(VOCABULARY): rng.uniform(-100, 100) for _ in range(3)},
        stop=lambda: rng.sample(["e", "t ", "an", "\ufffd", "\ufffd\ufffd", " the", "in "], 2),
        ignore_eos=lambda: True,
        skip_special_tokens=lambda: False,
        cache_salt=lambda: text(rng),
        include_stop_str_in_output=lambda: True,
        priority=lambda: rng.randint(-2, 2),
    )
    is_free = rng.random() < 0.65
    body |= {} if is_free else form(rng)
    if path != RUN:
        body |= some(rng, n=lambda: rng.randint(1, 3), return_token_ids=lambda: True)
    if path == TEXT:
        ids = rng.choices(range(VOCABULARY), k=rng.choice([1, 15, 16, 17]))
        body["prompt"] = rng.choice([text(rng, 1), ids, [text(rng, 1), text(rng, 1)], [ids, ids]])
        body |= some(rng, echo=lambda: True, logprobs=lambda: rng.choice([0, 1, 20]))
        body |= some(rng, max_tokens=lambda: rng.choice([0, 1]))
        return path, body | (some(rng, min_tokens=lambda: rng.randint(0, body["max_tokens"])) if is_free else {})
    body["messages"] = [message(rng) for _ in range(rng.randint(1, 3))]
    body |= some(rng, chat_template_kwargs=lambda: {"enable_thinking": False}, continue_final_message=lambda: True)
    if path == CHAT and rng.random() < 0.3:
        body |= {"logprobs": True, "top_logprobs": rng.choice([0, 2])}
    if rng.random() < 0.25:
        body |= tools(rng) | {"max_tokens": 120}
    return path, body


def damage(rng: Random, value: Any) -> None:
    """Replaces or removes one thing, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.7:
        damage(rng, value[key])
    elif rng.random() < 0.1:
        del value[key]
    else:
        value[key] = json.loads(json.dumps(rng.choice(ODD)))


def gathered(objects: list[Any]) -> dict[Any, Any]:
    """Joins the pieces of each choice. A whole reply is a stream of one piece."""
    texts: defaultdict[Any, str] = defaultdict(str)
    lists: defaultdict[Any, list[Any]] = defaultdict(list)
    for piece in objects:
        assert "error" not in piece and "errors" not in piece, piece
        if usage := piece.get("usage"):
            lists["usage"] = [usage["prompt_tokens"], usage["completion_tokens"]]
        if "choices" not in piece:
            texts["response"] += piece["response"]
            lists["calls"] += piece.get("tool_calls", [])
        for choice in piece.get("choices", []):
            index, said = choice["index"], choice.get("message") or choice.get("delta") or choice
            for field in ("text", "content", "reasoning_content", "finish_reason"):
                texts[index, field] += said.get(field) or choice.get(field) or ""
            for place, call in enumerate(said.get("tool_calls", [])):
                for field, more in call["function"].items():
                    texts[index, call.get("index", place), field] += more
            lists[index, "ids"] += choice.get("token_ids", [])
            for field, values in (choice["logprobs"] or {}).items():
                lists[index, field + " scores"] += values or []
    return {key: value for key, value in (texts | lists).items() if value}


@pytest.fixture(params=["tiny", "thinker"])
def server(request: pytest.FixtureRequest) -> Any:
    return request.getfixturevalue(request.param)


def test_a_well_formed_request_streams_what_it_returns_whole(server: Server) -> None:
    reasons: Counter[str] = Counter()
    for seed in range(150):
        path, body = well_formed(Random(seed))
        whole = server.answer(path, **body)
        events = server.post(path, stream=True, stream_options={"include_usage": True}, **body).events()
        whole, streamed = whole.get("result", whole), gathered(events)
        if "choices" not in whole and not isinstance(whole["response"], str):
            assert json.loads(streamed.pop("response")) == whole["response"], seed
            whole["response"] = ""
        assert streamed == gathered([whole]), seed
        reasons.update(choice["finish_reason"] for choice in whole.get("choices", []))
    assert set(reasons) == {"stop", "length", "tool_calls"}


def in_another_dialect(rng: Random, path: str, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if path == TEXT:
        return GENERATE, to_generate(body)
    dialect = CONVERSING[rng.choice(["responses", "messages"])]
    return dialect.path, dialect.body(without(body, "n", "return_token_ids", "logprobs", "top_logprobs"))


def test_a_well_formed_request_is_answered_alike_in_every_dialect(server: Server) -> None:
    seen: Counter[str] = Counter()
    for seed in range(60):
        path, body = well_formed(Random(seed))
        if path == TEXT:
            choices = server.answer(TEXT, **body | {"echo": False, "return_token_ids": True})["choices"]
            whole, events = (
                server.answer(GENERATE, **to_generate(body)),
                server.post(GENERATE, **to_generate(body), stream=True),
            )
            streamed = dict(sorted({event.get("index", 0): event for event in events.events()}.items())).values()
            for replies in (whole if isinstance(whole, list) else [whole], streamed):
                found = [(reply["text"], reply["output_ids"]) for reply in replies]
                assert found == [(choice["text"], choice["token_ids"]) for choice in choices], seed
            seen["generate"] += 1
            continue
        body = without(body, "n", "return_token_ids", "logprobs", "top_logprobs")
        # A response's items cannot tell two turns of the assistant's from one.
        body["messages"] = [next(turns) for _, turns in groupby(body["messages"], lambda turn: turn["role"])]
        expected = CONVERSING["chat"].ask(server, body)
        for name in ("responses", "messages"):
            for stream in (False, True):
                assert CONVERSING[name].ask(server, body, stream).comparable() == expected.comparable(), (seed, name)
        seen.update(kind for kind in ("text", "calls") if getattr(expected, kind))
    assert set(seen) == {"generate", "text", "calls"}


def check_shape(path: str, reply: Reply) -> None:
    if reply.body.startswith(b"event: "):
        assert named_events(reply)[-1]["type"] in ("message_stop", "response.completed", "response.incomplete")
    elif reply.status == 200:
        assert all(reply.events()) if reply.body.startswith(b"data: ") else reply.json()
    elif path.startswith(MESSAGES):
        assert reply.json()["type"] == "error" and set(reply.json()["error"]) == {"type", "message"}
    elif path == RUN:
        assert reply.json()["success"] is False and reply.json()["errors"][0]["message"]
    else:
        assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


def test_a_damaged_request_is_answered_or_refused_but_never_a_server_error(server: Server) -> None:
    statuses: Counter[tuple[str, int]] = Counter()
    for seed in range(1600):
        rng = Random(seed)
        path, body = well_formed(rng)
        if rng.random() < 0.5:
            path, body = in_another_dialect(rng, path, body)
        body |= some(rng, stream=lambda: True)
        if path == MESSAGES and rng.random() < 0.2:
            path += "/count_tokens"
        elif path in (TEXT, CHAT) and rng.random() < 0.1:
            path = rng.choice(["/tokenize", "/detokenize"])
            kept: dict[str, Any] = {key: body[key] for key in ("prompt", "messages", "tools") if key in body}
            body = kept if path == "/tokenize" else {"tokens": [1, 2, 402]}
        damage(rng, body)
        data = bytearray(json.dumps(body).encode())
        if rng.random() < 0.15:
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 9999])] = rng.choice([b"", b"\xff", b"\\ud800", b"[", b"9"])

        reply = server.send(path, bytes(data))
        assert reply.status in (200, 400, 404, 413), (seed, reply.body)
        assert b'"server_error"' not in reply.body, (seed, reply.body[-300:])
        check_shape(path, reply)
        statuses[path, reply.status] += 1
    for path in (TEXT, CHAT, RUN, RESPONSES, MESSAGES, GENERATE):
        assert statuses[path, 200] > 10 and statuses[path, 400] > 50, statuses
