"""The servers that the client tests share."""

import os
from collections.abc import Iterator

import pytest

from servers import TINY, Server, serve_fixture

# The SDKs would otherwise send loopback traffic to a proxy named in the environment.
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1," + os.environ.get("no_proxy", "")


@pytest.fixture(scope="session")
def smollm2() -> Iterator[Server]:
    """The real model, from the Hugging Face cache."""
    with serve_fixture("smollm2") as server:
        yield server


@pytest.fixture(scope="session")
def tiny() -> Iterator[Server]:
    """A quick model with random weights and a window of 1,024, served as `llama`."""
    with serve_fixture("llama", *TINY) as server:
        yield server


@pytest.fixture(scope="session")
def thinker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """The same model under a template that opens its reasoning for it."""
    template = tmp_path_factory.mktemp("template") / "thinker.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.reasoning_content }}{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
        "<think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    with serve_fixture("llama", *TINY, "--chat-template", str(template)) as server:
        yield server
