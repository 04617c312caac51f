"""What holds in every dialect: the same tokens, keys, padding, redaction, audit records and errors."""

import json
from dataclasses import replace

import pytest

from dialects import CONVERSING, GENERATE, MESSAGES, RESPONSES, to_generate
from servers import CHAT, NEIGHBOUR, TEXT, TINY, serve_fixture

each_dialect = pytest.mark.parametrize("dialect", CONVERSING.values(), ids=CONVERSING)

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}
CONVERSATION = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "How warm is it in Lima?"},
        {"role": "assistant", "content": "Let me see.", "reasoning_content": "A tool knows.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "17 degrees"},
        {"role": "user", "content": "And in Oslo?"},
    ],
    "tools": [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": CITY}}],
    "temperature": 0.9,
    "seed": 16,
    "max_tokens": 40,
}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12, "temperature": 0}


def test_one_seeded_conversation_gives_the_same_tokens_in_every_dialect_streamed_or_not(smollm2):
    (choice,) = smollm2.answer(CHAT, **CONVERSATION, return_token_ids=True)["choices"]
    prompt, reply = choice["prompt_token_ids"], choice["token_ids"]
    expected = CONVERSING["chat"].ask(smollm2, CONVERSATION)
    assert expected.tokens == (len(prompt), len(reply))
    assert expected != CONVERSING["chat"].ask(smollm2, CONVERSATION | {"seed": 17})

    completion = {"prompt": prompt} | {name: CONVERSATION[name] for name in ("temperature", "seed", "max_tokens")}
    for stream in (False, True):
        for dialect in CONVERSING.values():
            assert dialect.ask(smollm2, CONVERSATION, stream).comparable() == expected.comparable()
        texts = smollm2.post(TEXT, **completion, return_token_ids=True, stream=stream)
        pieces = texts.events() if stream else [texts.json()]
        assert [token for piece in pieces for token in piece["choices"][0]["token_ids"]] == reply
        generated = smollm2.post(GENERATE, **to_generate(completion), stream=stream)
        assert (generated.events()[-1] if stream else generated.json())["output_ids"] == reply


@each_dialect
def test_a_calls_arguments_stream_in_pieces_unless_the_dialect_has_them_as_an_object(smollm2, dialect):
    forced = CONVERSATION | {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "temperature": 0}
    ((name, arguments),) = dialect.ask(smollm2, forced, stream=True).calls
    assert (name, list(json.loads(arguments))) == ("weather", ["city"])
    lines = dialect.post(smollm2, forced, stream=True).body.splitlines()
    pieces = [line for line in lines if b'"function":' in line or b'_json":' in line or b'arguments.delta"' in line]
    assert len(pieces) > 3 or dialect is CONVERSING["workers_ai"]


@each_dialect
def test_a_call_that_was_cut_short_can_be_sent_back(smollm2, dialect):
    forced = CONVERSATION | {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "temperature": 0}
    length = CONVERSING["chat"].ask(smollm2, forced).tokens[1]
    cuts = (CONVERSING["chat"].ask(smollm2, forced | {"max_tokens": n}) for n in range(length - 6, 0, -1))
    cut = next(said for said in cuts if not said.calls[0][1].endswith("}"))
    said = dialect.ask(smollm2, forced | {"max_tokens": cut.tokens[1]})
    assert said.comparable() == cut.comparable()
    call = CALL | {"function": {"name": "weather", "arguments": said.calls[0][1]}}
    messages = [
        *CONVERSATION["messages"],
        {"role": "assistant", "tool_calls": [call]},
        {"role": "user", "content": "?"},
    ]
    assert dialect.ask(smollm2, forced | {"messages": messages, "max_tokens": 1}).tokens[1] == 1


@each_dialect
def test_the_events_of_tokens_are_one_size(smollm2, dialect):
    def sizes(**options):
        lines = dialect.post(smollm2, HELLO, stream=True, stream_options=options).body.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        own = [it for it in events if it.get("type", "_delta").endswith("delta") and "usage" not in it]
        return {len(json.dumps(it | {"sequence_number": 0}, separators=(",", ":"), ensure_ascii=False)) for it in own}

    assert len(sizes()) == 1 and len(sizes(include_obfuscation=False)) > 2


def test_generates_events_grow_only_by_whole_blocks(smollm2):
    body = to_generate({"prompt": "Once upon a time", "temperature": 0, "max_tokens": 12})
    assert {len(line) % 192 for line in smollm2.post(GENERATE, **body, stream=True).lines()} == {
        len('{,"obfuscation":""}')
    }


def bodies(content):
    chat = HELLO | {"messages": [{"role": "user", "content": content}]}
    completion = {"prompt": content, "max_tokens": 12, "temperature": 0}
    all_bodies = {dialect.path: dialect.body(chat) for dialect in CONVERSING.values()}
    return all_bodies | {TEXT: completion, GENERATE: to_generate(completion)}


def test_every_dialect_is_redacted_and_audited_alike(tmp_path):
    log = tmp_path / "audit.jsonl"
    with serve_fixture("llama_redacted", *TINY, "--audit-log", str(log)) as server:
        for content in ("Ask ada.lovelace@example.com.", "Ask [email]."):
            for path, body in bodies(content).items():
                server.answer(path, **body, cache_salt=content + path)
    ends = [record for record in map(json.loads, log.read_text().splitlines()) if "outcome" in record]
    counts = [(it["tenant"], it["prompt_tokens"], it["completion_tokens"], it["outcome"]) for it in ends]
    assert len(counts) == 12 and counts[:6] == counts[6:]
    assert len(set(counts[:4])) == len(set(counts[4:6])) == 1


def message_of(error):
    return (error.get("error") or error["errors"][0])["message"]


@pytest.mark.parametrize("path", bodies(""))
def test_errors_have_their_dialects_shape_and_an_overflow_its_known_words(tiny, path):
    body = bodies("word " * 1100)[path]
    overflow, stranger = tiny.post(path, **body), replace(tiny, key="wrong").post(path, **body)
    assert "prompt is too long" in message_of(overflow.json()) and "1024" in message_of(overflow.json())
    assert (stranger.status, overflow.status in (400, 413)) == (401, True)
    assert stranger.json().keys() == overflow.json().keys() == tiny.send(path).json().keys()
    assert (overflow.json().get("type") == "error") == (path == MESSAGES)

    misspelt = tiny.post(path, **bodies("a")[path], temprature=0)
    assert misspelt.status == 400 and "temprature" in message_of(misspelt.json())


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_key_goes_in_either_header(tiny, path):
    data = json.dumps(bodies("a")[path]).encode()
    assert [tiny.send(path, data, {"x-api-key": key}).status for key in (tiny.key, "wrong")] == [200, 401]


def test_a_tenant_is_told_its_own_window(tiny):
    def window(**headers):
        return tiny.send("/v1/models", headers=headers).json()["data"][0]["max_model_len"]

    small, neighbour = window(Authorization=f"Bearer {NEIGHBOUR}"), replace(tiny, key=NEIGHBOUR)
    assert (window(), window(Authorization="Bearer wrong"), small) == (1024, 1024, 816)
    assert neighbour.send("/v1/models/llama").json()["max_model_len"] == small
    assert neighbour.answer("/tokenize", prompt="a")["max_model_len"] == small
    assert [neighbour.post(TEXT, prompt=[5] * n, max_tokens=1).status for n in (small - 1, small)] == [200, 400]


def test_a_browser_is_let_in_only_from_a_chosen_origin(tiny):
    page = "https://chat.example.com"

    def allowed(server, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        preflight = server.send(MESSAGES, headers={"Origin": origin} | asks, method="OPTIONS")
        refusal = server.send(MESSAGES, b"{}", {"Origin": origin})
        assert refusal.status == 401
        assert (preflight.headers["Access-Control-Allow-Headers"] == "x-api-key") == (server is not tiny)
        return [reply.headers["Access-Control-Allow-Origin"] for reply in (preflight, refusal)]

    assert allowed(tiny, page) == [None, None]
    with serve_fixture("llama", *TINY, "--cors-origin", f"http://localhost:3000,{page}/") as server:
        assert allowed(server, page) == [page, page]
        assert allowed(server, "https://chat.example.com.evil.test") == [None, None]
