"""What each option does, what is refused, and the limits."""

import contextlib
import http.client
import json
import subprocess
import sys
import time
from typing import Any

import pytest

from servers import CHAT, PATIENCE, TESTS, TEXT, Server, serve_fixture

HELLO = [{"role": "user", "content": "Hello"}]
RUN = "/client/v4/accounts/a/ai/run/llama"
END = 402  # the small model's <|im_end|>


@pytest.mark.parametrize("name", ["api.py", "requests_reported.py"])
def test_the_acceptance_script_passes(smollm2: Server, name: str) -> None:
    script = TESTS / "acceptance" / name
    subprocess.run([sys.executable, script, smollm2.url, "--key", smollm2.key], check=True)


def test_tokenize_agrees_with_transformers_and_detokenize_undoes_it(smollm2: Server) -> None:
    cases = json.loads((TESTS / "reference/smollm2-135m/expected.json").read_text())["cases"]
    cases = [case for case in cases if "text" in case]
    assert any("messages" in case for case in cases)
    for case in cases:
        request = {"messages": case["messages"]} if "messages" in case else {"prompt": case["text"]}
        assert smollm2.answer("/tokenize", **request)["tokens"] == case["prompt_ids"]
        assert smollm2.answer("/detokenize", tokens=case["prompt_ids"])["prompt"] == case["text"]


def tokens(server: Server, **options: Any) -> Any:
    request = {"prompt": "a", "max_tokens": 24, "seed": 1, "ignore_eos": True} | options
    return server.answer(TEXT, return_token_ids=True, **request)["choices"][0]["token_ids"]


def test_each_sampling_option_takes_effect(tiny: Server) -> None:
    greedy, drawn = tokens(tiny, temperature=0), tokens(tiny)
    assert greedy != drawn == tokens(tiny) != tokens(tiny, seed=2)
    assert tokens(tiny, seed=None) != tokens(tiny, seed=None)
    for narrowed in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-46}):
        assert tokens(tiny, **narrowed) == greedy
    for penalty in ({"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}):
        assert len(set(tokens(tiny, temperature=0, **penalty))) < len(set(greedy))
    assert tokens(tiny, stop_token_ids=[drawn[3]]) == drawn[: drawn.index(drawn[3]) + 1]


def test_the_end_token_is_counted_and_shown_only_on_request(tiny: Server) -> None:
    def ending(**options: Any) -> Any:
        reply = tiny.answer(TEXT, prompt="a", logit_bias={END: 100}, max_tokens=2, **options)
        choice = reply["choices"][0]
        return choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]

    assert ending() == ("", "stop", 1)
    assert ending(ignore_eos=True) == ("", "length", 2)
    assert ending(ignore_eos=True, skip_special_tokens=False) == ("<|im_end|>" * 2, "length", 2)


def test_a_default_length_gives_way_to_the_window_and_a_given_one_does_not(tiny: Server) -> None:
    assert [len(tokens(tiny, prompt=[5] * n, max_tokens=None)) for n in (1, 1023)] == [16, 1]
    for prompt, max_tokens in ((1024, None), (1023, 2)):
        error = tiny.post(TEXT, prompt=[5] * prompt, max_tokens=max_tokens).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert str(prompt) in error["message"] and "1024" in error["message"]


def test_offsets_point_at_their_tokens(tiny: Server) -> None:
    prompt = "the cat<|im_end|> sat"
    choice = tiny.answer(TEXT, prompt=prompt, echo=True, logprobs=0, max_tokens=0)["choices"][0]
    scores = choice["logprobs"]
    assert choice["text"] == "".join(scores["tokens"]) == prompt
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert prompt.startswith(token, offset)


def test_a_salt_separates_cached_prefixes(tiny: Server) -> None:
    def cached(salt: str) -> Any:
        usage = tiny.answer(TEXT, prompt=[7] * 65, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("one", "one", "two")] == [0, 64, 0]


def test_a_deployments_redaction_applies_on_every_route() -> None:
    given, masked = "Ask ada@example.com on +44 20 7946 0958.", "Ask [email] on [phone]."
    with serve_fixture("llama_redacted", "--weights", str(TESTS / "reference/llama")) as server:
        assert server.answer(TEXT, prompt=given, echo=True, max_tokens=0)["choices"][0]["text"] == masked
        chat = server.answer(CHAT, **said(role="user", content=given), max_tokens=1, return_token_ids=True)
        read = server.answer("/detokenize", tokens=chat["choices"][0]["prompt_token_ids"])
        assert masked in read["prompt"]


def test_reasoning_is_returned_apart_unless_it_is_turned_off(thinker: Server) -> None:
    request = {"messages": HELLO, "max_tokens": 3, "logit_bias": {64: 100}}  # "a"
    message = thinker.answer(CHAT, **request)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("aaa", "")
    assert thinker.answer(RUN, **request)["result"]["choices"][0]["message"] == message
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        message = thinker.answer(CHAT, **request, **off)["choices"][0]["message"]
        assert (message.get("reasoning_content"), message["content"]) == (None, "aaa")


@pytest.mark.parametrize("scores", [{}, {"logprobs": True, "top_logprobs": 3}])
def test_events_are_one_size_whatever_their_tokens(smollm2: Server, scores: Any) -> None:
    def sizes(**options: Any) -> set[int]:
        request = {"messages": HELLO, "max_tokens": 12, "temperature": 0, "stream": True}
        return {len(line) for line in smollm2.post(CHAT, **request, **scores, **options).lines()}

    assert len(sizes()) == 1
    assert len(sizes(stream_options={"include_obfuscation": False})) > 3


def said(**message: Any) -> dict[str, Any]:
    return {"messages": [message]}


def schema(given: Any) -> dict[str, Any]:
    wrapped = {"name": "s", "schema": given}
    return {"response_format": {"type": "json_schema", "json_schema": wrapped}}


def functions(*names: str) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": {"name": name}} for name in names]}


REFUSED: list[tuple[str, dict[str, Any], str]] = [
    (CHAT, {"temperature": "0.5"}, "temperature"),
    (CHAT, {"temperature": 2.01}, "temperature"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": 1.5}, "max_tokens"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"stop": [1]}, "stop"),
    (CHAT, {"stop": ["x"] * 65}, "stop"),
    (CHAT, {"stop": "x" * 1025}, "stop"),
    (CHAT, {"stop_token_ids": [9999]}, "stop_token_ids"),
    (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"9999": 1}}, "logit_bias"),
    (CHAT, {"temprature": 0}, "temprature"),
    (CHAT, {"min_tokens": 9, "ignore_eos": True, "max_tokens": 8}, "min_tokens"),
    (CHAT, {"min_tokens": 9, "ignore_eos": True} | schema({"const": 1}), "min_tokens"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"reasoning_effort": "hihg"}, "reasoning_effort"),
    (CHAT, {"priority": "high"}, "priority"),
    (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
    (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
    (CHAT, {"guided_regex": "a(?=b)"}, "guided_regex"),
    (CHAT, {"guided_regex": "a"} | schema({}), "guided_regex"),
    (CHAT, {"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
    (CHAT, {"structured_outputs": {"grammar": "start: b"}}, "structured_outputs"),
    (CHAT, {"ebnf": "root ::= " + '"a"' * 90_000}, "ebnf"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    (CHAT, said(role="user\nsystem", content=""), "messages[0].role"),
    (CHAT, said(role="user", content=None), "messages[0].content"),
    (CHAT, said(role="user", content=[{"type": "image_url"}]), "messages[0].content[0].type"),
    (CHAT, said(role="assistant", tool_calls=[{"function": {}}]), "messages[0].tool_calls[0].function.name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, functions("f") | {"tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    (CHAT, functions("f", "f"), "tools"),
    (CHAT, functions('f"'), "tools[0].function.name"),
    (CHAT, schema({"type": "array", "uniqueItems": True}), "response_format"),
    (CHAT, schema({"description": "x" * (256 << 10)}), "response_format"),
    (TEXT, {"suffix": "x"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"logprobs": 20, "n": 128, "max_tokens": 1000}, "logprobs"),
    (TEXT, {"prompt": ["a"] * 129, "n": 2}, "prompt"),
    (TEXT, {"prompt": ["a", ""]}, "prompt"),
]


@pytest.mark.parametrize(("path", "fields", "param"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_refusal_names_its_parameter(tiny: Server, path: str, fields: Any, param: str) -> None:
    reply = tiny.post(path, **({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | fields)
    assert (reply.status, reply.json()["error"]["param"]) == (400, param)


def test_an_echo_too_large_to_hold_is_refused(smollm2: Server) -> None:
    reply = smollm2.post(TEXT, prompt=[[7] * 4_097] * 2, n=128, echo=True, max_tokens=0)
    error = reply.json()["error"]
    assert (reply.status, error["param"]) == (400, "echo")
    assert "1048832" in error["message"]


def test_values_that_ask_for_nothing_are_accepted(tiny: Server) -> None:
    idle = {"user": "u", "suffix": "", "best_of": 1, "stop": [], "unknown": None, "max_tokens": 24.0}
    assert tokens(tiny, **idle) == tokens(tiny, min_tokens=24) == tokens(tiny)


def test_a_100_mb_body_is_refused_before_it_is_sent(tiny: Server) -> None:
    connection = http.client.HTTPConnection(tiny.url.removeprefix("http://"), timeout=PATIENCE)
    headers = {"Authorization": f"Bearer {tiny.key}", "Content-Length": str(10**8)}
    connection.request("POST", TEXT, headers=headers)
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, "request_too_large")
    connection.close()


def test_a_100_mb_body_of_undeclared_length_is_not_buffered(tiny: Server) -> None:
    before = tiny.kilobytes("VmHWM")
    connection = http.client.HTTPConnection(tiny.url.removeprefix("http://"), timeout=PATIENCE)
    chunks = (b" " * 10**6 for _ in range(100))
    with contextlib.suppress(ConnectionError):  # the server discards for only a few seconds
        connection.request("POST", TEXT, chunks, {"Authorization": f"Bearer {tiny.key}"})
    assert connection.getresponse().status == 413
    connection.close()
    assert tiny.kilobytes("VmHWM") - before < 10_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(tiny: Server, stream: bool) -> None:
    def wait_until(running: bool) -> None:
        deadline = time.monotonic() + PATIENCE
        while bool(tiny.metric("vllm:num_requests_running")) != running:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    wait_until(running=False)
    before = tiny.metric("vllm:generation_tokens_total")
    body = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": stream}
    connection = http.client.HTTPConnection(tiny.url.removeprefix("http://"), timeout=PATIENCE)
    connection.request("POST", TEXT, json.dumps(body), {"Authorization": f"Bearer {tiny.key}"})
    wait_until(running=True)
    connection.close()
    wait_until(running=False)
    assert tiny.metric("vllm:generation_tokens_total") - before < 128_000


def test_a_client_that_stops_reading_is_cut_off_and_holds_nobody_up(tiny: Server) -> None:
    body = {"prompt": [5] * 200, "n": 128, "max_tokens": 200, "ignore_eos": True}
    body |= {"echo": True, "logprobs": 0, "stream": True}
    connection = http.client.HTTPConnection(tiny.url.removeprefix("http://"), timeout=PATIENCE)
    connection.request("POST", TEXT, json.dumps(body), {"Authorization": f"Bearer {tiny.key}"})
    unread = connection.getresponse()
    assert len(tokens(tiny)) == 24
    while tiny.metric("vllm:num_requests_running") or tiny.metric("vllm:num_requests_waiting"):
        time.sleep(0.05)
    *events, last, done = unread.read().split(b"\n\n")[:-1]
    assert (json.loads(last[6:])["error"]["code"], done) == ("slow_reader", b"data: [DONE]")
    assert 16_384 <= len(events) < 128 * 400
