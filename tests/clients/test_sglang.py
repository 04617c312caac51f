"""SGLang's `/generate` and the routes around it, and the order of a tenant's queue."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from dialects import GENERATE, MESSAGES
from servers import NEIGHBOUR, PATIENCE, TEXT, Reply

END = 402  # the small model's <|im_end|>
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def test_a_stream_repeats_everything_so_far_and_ends_as_the_whole_reply(tiny):
    body = {"text": "the cat", "sampling_params": GREEDY, "rid": "mine", "return_logprob": True, "logprob_start_len": 0}
    whole, events = tiny.answer(GENERATE, **body), tiny.post(GENERATE, **body, stream=True).events()
    assert [event["output_ids"] for event in events] == [whole["output_ids"][:n] for n in (1, 2, 3, 4, 5, 6, 6)]
    assert [event["meta_info"]["finish_reason"] for event in events[-2:]] == [None, {"type": "length", "length": 6}]
    for reply in (whole, events[-1]):
        del reply["meta_info"]["e2e_latency"]
    assert (events[-1]["text"], events[-1]["meta_info"]) == (whole["text"], whole["meta_info"])
    assert whole["meta_info"]["id"] == "mine"

    sparse = tiny.post(GENERATE, text="a", sampling_params=GREEDY | {"stream_interval": 4}, stream=True).events()
    assert [event["meta_info"]["completion_tokens"] for event in sparse] == [1, 5, 6]


def test_each_prompt_of_a_batch_has_its_own_parameters(tiny):
    texts, each = ["a", "the"], [GREEDY, {"sampling_seed": 1, "max_new_tokens": 3, "ignore_eos": True}]
    alone = [tiny.answer(GENERATE, text=text, sampling_params=own) for text, own in zip(texts, each, strict=True)]
    batch = tiny.answer(GENERATE, text=texts, sampling_params=each, rid="b")
    assert [it["output_ids"] for it in batch] == [it["output_ids"] for it in alone]
    assert [it["meta_info"]["id"] for it in batch] == ["b_0", "b_1"]
    events = tiny.post(GENERATE, text=texts, sampling_params=each, stream=True).events()
    assert {event["index"]: event["text"] for event in events} == {0: alone[0]["text"], 1: alone[1]["text"]}


def test_a_stop_is_named_and_kept_only_on_request(tiny):
    def stop(token, **more):
        reply = tiny.answer(GENERATE, text="a", sampling_params={"logit_bias": {token: 100}, **more})
        return reply["text"], reply["meta_info"]["finish_reason"]

    assert stop(END) == ("", {"type": "stop", "matched": END})
    assert stop(64, stop="aa") == ("", {"type": "stop", "matched": "aa"})
    assert stop(64, stop="aa", no_stop_trim=True)[0] == "aa"
    assert stop(64)[1] == {"type": "length", "length": 128}


def test_a_prompts_scores_start_where_they_are_asked_to_and_equal_a_completions(tiny):
    ids = [5, 6, 7, 8, 9]
    scores = tiny.answer(TEXT, prompt=ids, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    asked = {"return_logprob": True, "logprob_start_len": [2, -1], "top_logprobs_num": 3}
    body = asked | {"input_ids": [ids, ids], "sampling_params": {"max_new_tokens": 0}, "return_text_in_logprobs": True}
    from_two, none = [reply["meta_info"] for reply in tiny.answer(GENERATE, **body)]
    expected = zip([None, *scores["token_logprobs"][3:]], ids[2:], scores["tokens"][2:], strict=True)
    assert from_two["input_token_logprobs"] == [list(entry) for entry in expected]
    assert [top and len(top) for top in from_two["input_top_logprobs"]] == [None, 3, 3]
    assert none["input_token_logprobs"] == none["output_token_logprobs"] == []


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"sampling_params": {"max_new_tokns": 1}}, "sampling_params.max_new_tokns"),
        ({"sampling_params": {"max_new_tokens": -1}}, "sampling_params.max_new_tokens"),
        ({"sampling_params": {"stop_regex": "a"}}, "sampling_params.stop_regex"),
        ({"text": ["a", "b"], "sampling_params": [{"regex": "a"}, {}]}, "sampling_params"),
        ({"text": ["a", "b"], "sampling_params": [{"guided_regex": "a"}, {}]}, "sampling_params"),
        ({"text": ["a", "b"], "sampling_params": [{}, {"min_tokens": 5}]}, "sampling_params"),
        ({"input_ids": [1]}, "text"),
        ({"lora_path": "adapter"}, "lora_path"),
    ],
)
def test_a_refusal_names_its_parameter(tiny, fields, param):
    reply = tiny.post(GENERATE, **{"text": "a"} | fields)
    assert (reply.status, reply.json()["error"]["param"]) == (400, param)


def test_tools_can_read_what_they_need_without_a_key(smollm2):
    def read(path):
        reply = smollm2.send(path, headers={})
        assert reply.status == 200
        return reply.json()

    assert read("/get_model_info") == read("/model_info")
    assert read("/model_info")["tokenizer_path"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    (state,) = read("/server_info")["internal_states"]
    assert state["memory_usage"]["token_capacity"] == read("/v1/loads")["loads"][0]["max_total_num_tokens"] == 65_536
    assert read("/health_generate") == read("/ready") == read("/health")
    assert [smollm2.send(path, b"{}", {}).status for path in ("/flush_cache", "/abort_request")] == [401, 401]


def test_a_flush_reaches_only_the_callers_tenant(tiny):
    def cached(server):
        body = {"input_ids": [9] * 33, "sampling_params": GREEDY}
        return server.answer(GENERATE, **body)["meta_info"]["cached_tokens"]

    both = [tiny, replace(tiny, key=NEIGHBOUR)]
    assert [cached(server) for server in both * 2] == [0, 0, 32, 32]
    assert tiny.send("/flush_cache?timeout=60", b"").body.startswith(b"Cache flushed.")
    assert [cached(server) for server in both] == [0, 32]


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def occupied(server, rid):
    """A request of 200,000 tokens, one after another, which the neighbour's others must wait behind."""
    eventually(lambda: not server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting"))
    params = GREEDY | {"max_new_tokens": 800, "n": 128, "stream_interval": 800}
    body = json.dumps({"text": ["a", "b"], "sampling_params": params, "rid": rid, "stream": True})
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)) as connection:
        connection.request("POST", GENERATE, body, {"Authorization": f"Bearer {server.key}"})
        yield connection.getresponse()


def test_an_abort_reaches_only_the_callers_requests_of_that_name(tiny):
    neighbour = replace(tiny, key=NEIGHBOUR)
    with occupied(neighbour, "job-1") as stream, ThreadPoolExecutor() as pool:
        for server, body in ((tiny, {"abort_all": True}), (tiny, {"rid": "job"}), (neighbour, {"rid": "job-2"})):
            assert server.post("/abort_request", **body).status == 200
        assert neighbour.post("/abort_request", rid="").status == 400

        # These two end only by being aborted, since the first request is still ahead of them.
        text = pool.submit(neighbour.answer, TEXT, prompt="a", rid="late")
        message = pool.submit(neighbour.post, MESSAGES, messages=[{"role": "user", "content": "a"}], rid="later")
        eventually(lambda: neighbour.post("/abort_request", rid="late") and text.done() and message.done())
        assert text.result()["choices"][0]["finish_reason"] == "abort"
        assert message.result().status == 400 and b"aborted" in message.result().body

        neighbour.post("/abort_request", rid="job")
        ends = {it["index"]: it["meta_info"]["finish_reason"] for it in Reply(200, stream.read()).events()}
    assert len(ends) == 256 and ends[255]["type"] == "abort"


@pytest.mark.parametrize(("path", "priority"), [(TEXT, -1), (GENERATE, 1)])
def test_a_request_with_priority_overtakes_its_tenants_queue(tiny, path, priority):
    neighbour = replace(tiny, key=NEIGHBOUR)
    with occupied(neighbour, "long"):
        body = {"prompt": "a", "temperature": 0} if path == TEXT else {"text": "a", "sampling_params": GREEDY}
        neighbour.answer(path, **body, priority=priority)
        assert tiny.metric("vllm:num_requests_waiting") > 0
