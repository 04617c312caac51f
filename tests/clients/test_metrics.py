"""`/metrics` in both of Prometheus's formats."""

import re

import pytest

from servers import TEXT

OPEN_METRICS = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"


@pytest.mark.parametrize(("accept", "counter"), [("*/*", ""), (OPEN_METRICS, "_total")])
def test_every_sample_is_declared_with_a_type_that_gos_parser_knows(tiny, accept, counter):
    tiny.answer(TEXT, prompt="a", temperature=0)
    reply = tiny.send("/metrics", headers={"Accept": accept})
    text, is_open = reply.body.decode(), accept == OPEN_METRICS
    assert reply.headers.get_content_type() == ("application/openmetrics-text" if is_open else "text/plain")
    assert text.endswith("# EOF\n") == is_open

    endings = {"gauge": [""], "counter": [counter], "histogram": ["_bucket", "_sum", "_count"]}
    types = dict(re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE))
    assert re.findall(r"^# HELP (\S+) ", text, re.MULTILINE) == list(types)
    declared = {name + ending for name, kind in types.items() for ending in endings[kind]}
    samples = set(re.findall(r"^([^#{]+)\{", text, re.MULTILINE))
    assert {"plimsoll_build_info", "vllm:generation_tokens_total"} <= samples <= declared
