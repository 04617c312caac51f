"""What vLLM and SGLang add to OpenAI's routes, and what real conversations and templates need."""

import json
import re

import pytest

from dialects import RUN
from servers import CHAT, TEXT, TINY, serve_fixture

HELLO = [{"role": "user", "content": "Hello"}]
END = 402  # the small model's <|im_end|>
A = {"logit_bias": {64: 100}}  # forces "a"
DATE, WORDS = r"\d{4}-\d\d", ["yes", "no way", "é"]
GBNF = 'root ::= item ("," item){2}\nitem ::= [0-9] | "(" root ")"'


def said(server, **fields):
    return server.answer(CHAT, **{"messages": HELLO, "seed": 1} | fields)["choices"][0]["message"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": DATE}, DATE),
        ({"regex": DATE}, DATE),
        ({"structured_outputs": {"regex": DATE}}, DATE),
        ({"guided_choice": WORDS}, "|".join(WORDS)),
        ({"structured_outputs": {"choice": WORDS, "json": None}}, "|".join(WORDS)),
        ({"ebnf": GBNF, "logit_bias": {7: -100}}, r"\d,\d,\d"),  # no "("
        ({"guided_grammar": 'start: "SELECT " NAME\nNAME: /[a-c]{2}/'}, "SELECT [a-c]{2}"),
        ({"guided_json": '{"enum": [17, 783]}'}, "17|783"),
        ({"structured_outputs": {"json": {"const": [1]}}}, r"\[\s*1\s*\]"),
    ],
)
def test_an_answer_takes_its_form_under_each_name(tiny, fields, pattern):
    for seed in range(3):
        assert re.fullmatch(pattern, said(tiny, **fields, seed=seed)["content"], re.ASCII)
    choice = tiny.answer(TEXT, prompt="a", max_tokens=200, seed=1, **fields)["choices"][0]
    assert re.fullmatch(pattern, choice["text"], re.ASCII) and choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "array"},
        {"properties": {"a": {"$ref": "https://example.com/a.json"}}},
        {"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["a"]},
        {"properties": {"a": {"type": "text", "pattern": "(?<=a)"}}},
        {"properties": {str(n): {} for n in range(501)}},
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(smollm2, parameters):
    def status(strict):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]
        # The refusal of an overlong reply comes after the schema's, and spares the prompt's work.
        reply = smollm2.post(CHAT, messages=HELLO, tools=tools, tool_choice="required", max_tokens=9000)
        return reply.json()["error"]["code"]

    assert status(False) == "context_length_exceeded" != status(True)


def test_allowed_tools_binds_the_calls_and_leaves_the_prompt_alone(tiny):
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    request = {"messages": HELLO, "tools": tools, "max_tokens": 120, "parallel_tool_calls": False}
    only_g = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    for seed in range(4):
        reply = tiny.answer(CHAT, **request, tool_choice=only_g, seed=seed)
        assert [call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]] == ["g"]
    assert reply["usage"]["prompt_tokens"] == tiny.answer("/tokenize", messages=HELLO, tools=tools)["count"]


def prompt_of(server, **fields):
    tokens = server.answer("/tokenize", **{"messages": HELLO} | fields)["tokens"]
    return server.answer("/detokenize", tokens=tokens)["text"]


def test_the_final_message_can_be_continued(tiny, thinker):
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}], "continue_final_message": True}
    assert prompt_of(tiny, **begun, add_generation_prompt=False).endswith("assistant\nWell,")
    assert said(thinker, **begun, **A, max_tokens=2)["content"] == "aa"


def test_whatever_a_server_has_returned_can_be_sent_back(tiny):
    def shown(**turn):
        result = {"role": "function", "name": "f", "content": None}
        return prompt_of(tiny, messages=[*HELLO, {"role": "assistant", **turn}, result])

    for arguments in ('{"city": "Os', "[1]", "Oslo"):
        call = {"name": "f", "arguments": arguments}
        assert json.dumps(arguments) in shown(tool_calls=[{"function": call}]) == shown(function_call=call)
    assert "ls -l" in shown(tool_calls=[{"type": "custom", "custom": {"name": "f", "input": "ls -l"}}])
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "So."}]
    assert shown(content=parts) == shown(content="So.", reasoning="hm")


def test_prompt_logprobs_equal_an_echos_and_leave_the_replys_alone(tiny):
    request = {"prompt": [5, 6, 7, 8], "max_tokens": 2, "temperature": 0, "logprobs": 1}
    echo = tiny.answer(TEXT, **request, echo=True)["choices"][0]["logprobs"]["token_logprobs"]
    choice = tiny.answer(TEXT, **request, prompt_logprobs=3)["choices"][0]
    first, *rest = choice["prompt_logprobs"]
    assert [first] + [own[token]["logprob"] for own, token in zip(rest, "678", strict=True)] == echo[:4]
    assert all({entry["rank"] for entry in own.values()} - {None} == {1, 2, 3} for own in rest)
    assert choice["logprobs"] == tiny.answer(TEXT, **request)["choices"][0]["logprobs"]

    chat = tiny.answer(CHAT, messages=HELLO, max_tokens=1, temperature=0, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"] and chat["choices"][0]["logprobs"] is None


def test_no_stop_counts_before_min_tokens_and_one_is_kept_on_request(tiny):
    def ending(**fields):
        reply = tiny.answer(TEXT, prompt="a", temperature=0, **fields)
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    assert ending(logit_bias={END: 100, 64: 50}, min_tokens=5) == ("aaaaa", 6)
    assert ending(**A, stop="aa", min_tokens=3) == ("aaa", 5)
    assert ending(**A, stop="aa", include_stop_str_in_output=True) == ("aa", 2)
    assert ending(**A, stop_token_ids=[64], include_stop_str_in_output=True) == ("a", 1)


def test_every_event_can_have_the_usage_so_far(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = tiny.post(CHAT, messages=HELLO, **A, max_tokens=3, stream=True, stream_options=options).events()
    assert [event["usage"]["completion_tokens"] for event in events] == [0, 1, 2, 3, 3, 3]


def test_hints_change_nothing(tiny):
    hints = {"reasoning_effort": "medium", "verbosity": "low", "prompt_cache_options": {"ttl": "30m"}, "stop": ""}
    assert said(tiny, max_tokens=9, model="default", **hints) == said(tiny, max_tokens=9)
    assert said(tiny, max_tokens=40, repeat_penalty=0.2) == said(tiny, max_tokens=40, repetition_penalty=0.2)


@pytest.fixture(scope="module")
def always_thinks(tmp_path_factory):
    """As GLM-5.3's template: no switch, and its highest effort for any word that it does not know."""
    template = tmp_path_factory.mktemp("template") / "always.jinja"
    template.write_text(
        "{# tools <tool_call><arg_key> #}Effort: {{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}. "
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}<think>"
    )
    with serve_fixture("llama", *TINY, "--chat-template", str(template)) as server:
        yield server


def test_thinking_is_turned_off_even_where_the_template_has_no_switch(always_thinks):
    assert prompt_of(always_thinks) == "Effort: max. Hello<think>"
    assert prompt_of(always_thinks, reasoning_effort="medium") == "Effort: high. Hello<think>"
    for off in ({"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}):
        assert prompt_of(always_thinks, **off) == "Effort: low. Hello<think></think>"
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert said(always_thinks, **off, **A, max_tokens=2)["content"] == "aa"


def test_turning_it_off_is_refused_where_the_model_alone_decides(tmp_path):
    template = tmp_path / "maybe.jinja"
    template.write_text("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")
    with serve_fixture("llama", *TINY, "--chat-template", str(template)) as server:
        for variables in ({}, {"enable_thinking": False}):
            reply = server.post(CHAT, messages=HELLO, reasoning_effort="none", chat_template_kwargs=variables)
            assert (reply.status, reply.json()["error"]["param"]) == (400, "reasoning_effort")


def test_workers_ais_defaults_follow_the_kind_of_model(tiny, thinker, always_thinks):
    def run(server, **fields):
        result = server.answer(RUN, messages=HELLO, seed=1, ignore_eos=True, **fields)["result"]
        return result["usage"], result.get("choices") or result["response"]

    assert run(tiny)[0]["completion_tokens"] == 256 and run(always_thinks)[0]["total_tokens"] == 1024
    for server, temperature in ((tiny, 0.6), (thinker, 0.6), (always_thinks, 1)):
        assert run(server, max_tokens=40)[1] == run(server, max_tokens=40, temperature=temperature)[1]
