"""Families' own formats over HTTP, from a model with random weights that a grammar or a bias steers."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from dialects import CONVERSING, GENERATE, MESSAGES, RESPONSES, RUN
from servers import CHAT, TESTS, TINY, Server, serve_fixture

each_dialect = pytest.mark.parametrize("dialect", CONVERSING.values(), ids=CONVERSING)

MARKERS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
IDS = {marker: 403 + place for place, marker in enumerate(MARKERS)}
TEMPLATE = (
    "Reasoning: {{ reasoning_effort | default('medium') }}{% for m in messages %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant{# <|channel|> #}"
)
SCHEMA = {
    "type": "object",
    "properties": {"zip": {"$ref": "#/$defs/zip"}},
    "required": ["zip"],
    "additionalProperties": False,
    "$defs": {"zip": {"const": "12345"}},
}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200, "temperature": 0}
CALL = {
    "tools": [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "find"}},
}
ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}}
TOKENIZER = json.loads((TESTS / "reference/llama/tokenizer.json").read_text())
# It chooses the analysis, writes `a` until the penalty outweighs the bias, and ends the message.
THINKS = {
    "logit_bias": {TOKENIZER["model"]["vocab"]["a"]: 100, IDS["<|channel|>"]: 100, IDS["<|end|>"]: 75},
    "frequency_penalty": 2,
}


@pytest.fixture(scope="module")
def channels(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """The small model with gpt-oss's special tokens, and a template that uses them."""
    folder: Path = tmp_path_factory.mktemp("channels")
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(TESTS / "reference/llama" / name)
    added = TOKENIZER["added_tokens"]
    added = added + [added[0] | {"id": token, "content": marker} for marker, token in IDS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | {"added_tokens": added}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serve_fixture("llama", "--weights", str(folder)) as server:
        yield server


@each_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_channels_become_reasoning_and_then_an_answer_or_a_call(channels, dialect, stream):
    answered, called = (dialect.ask(channels, HELLO | THINKS | form, stream) for form in (ANSWER, CALL))
    assert set(answered.reasoning) == set(called.reasoning) == {"a"}
    assert (json.loads(answered.text), answered.calls) == ({"zip": "12345"}, [])
    assert (called.text, called.comparable()[2]) == ("", [("find", {"zip": "12345"})])


def test_an_effort_is_one_of_three_and_none_skips_the_analysis(channels):
    def prompt(**fields):
        tokens = channels.answer("/tokenize", messages=HELLO["messages"], **fields)["tokens"]
        return channels.answer("/detokenize", tokens=tokens)["text"]

    assert prompt(reasoning_effort="max").startswith("Reasoning: high<|start|>")
    assert prompt(reasoning_effort="none").startswith("Reasoning: low<|start|>")
    said = CONVERSING["chat"].ask(channels, HELLO | THINKS | ANSWER | {"reasoning_effort": "none"})
    assert (said.reasoning, json.loads(said.text)) == ("", {"zip": "12345"})


@pytest.mark.parametrize(("marker", "reason"), [("<|return|>", "stop"), ("<|call|>", "stop"), ("<|end|>", "length")])
def test_a_reply_ends_at_a_return_or_a_call(channels, marker, reason):
    (choice,) = channels.answer(CHAT, **HELLO | {"max_tokens": 3}, logit_bias={IDS[marker]: 100})["choices"]
    assert (choice["finish_reason"], choice["message"]["content"] or "") == (reason, "")


def test_a_templates_own_switch_takes_what_clients_ask(tmp_path):
    template = tmp_path / "switch.jinja"
    template.write_text("{{ '<think>' if thinking else '</think>' }}")
    with serve_fixture("llama", *TINY, "--chat-template", str(template)) as server:
        for fields, prompt in [
            ({}, "</think>"),
            ({"reasoning_effort": "high"}, "<think>"),
            ({"chat_template_kwargs": {"enable_thinking": True}}, "<think>"),
            ({"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "high"}, "</think>"),
        ]:
            tokens = server.answer("/tokenize", messages=HELLO["messages"], **fields)["tokens"]
            assert server.answer("/detokenize", tokens=tokens)["text"] == prompt


def test_a_spec_overrides_the_formats_that_the_template_suggests(tmp_path):
    template = tmp_path / "thinker.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}{# <tool_call> </think> #}<think>")
    with serve_fixture("llama_formats", *TINY, "--chat-template", str(template)) as server:
        (choice,) = server.answer(CHAT, **HELLO, **CALL, return_token_ids=True)["choices"]
        written = server.answer("/detokenize", tokens=choice["token_ids"])["text"]
    assert written.startswith("<tool_call>find") and "<arg_value>12345</arg_value>" in written
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "find", "arguments": '{"zip": "12345"}'}


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
SCREENSHOT = {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot"}}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        *((CHAT, {"messages": said({"type": kind})}, kind) for kind in ("image_url", "input_audio", "video_url")),
        (CHAT, {"messages": [{"role": "user", "content": "What is it?", "images": ["AA=="]}]}, "messages[0].images"),
        (RESPONSES, {"input": said({"type": "input_image"})}, "input_image"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": [{"type": "input_image"}]}]}, "input_image"),
        (RESPONSES, {"input": [SCREENSHOT]}, "screenshot"),
        (MESSAGES, {"messages": said(IMAGE), "max_tokens": 1}, "image"),
        (MESSAGES, {"messages": said({"type": "tool_result", "content": [IMAGE]}), "max_tokens": 1}, "image"),
        *((GENERATE, {"text": "a", name: "AA=="}, name) for name in ("image_data", "audio_data", "video_data")),
        (RUN, {"prompt": "What is it?", "image": [1, 2]}, "image"),
        (RUN, {"messages": said({"type": "image_url"})}, "image_url"),
    ],
)
def test_what_is_not_text_is_refused_by_name(tiny, path, body, named):
    reply = tiny.post(path, **body)
    assert reply.status == 400 and named.encode() in reply.body and b"only text" in reply.body, reply.body
