"""The status page in a real browser, against the metrics."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from html.parser import HTMLParser
from http.client import HTTPConnection

import pytest

from servers import KEY, NEIGHBOUR, PATIENCE, TEXT, TINY, serve_fixture

ADMIN = "the-key-of-an-operator"
MARKUP = "<b id=injected>x</b>"
TOTALS = {
    "running": "plimsoll_tenant_running",
    "waiting": "plimsoll_tenant_waiting",
    "pages": "plimsoll_kv_pages",
}
COLUMNS = {
    "Running": "running",
    "Waiting": "waiting",
    "Cached": "kv_pages_cached",
    "Pages": "kv_pages_used",
    "Served": 'requests_total.*"served"',
    "Over limit": 'requests_total.*"rate_limited"',
    "Tokens in": "prompt_tokens_total",
    "Tokens out": "completion_tokens_total",
}


class Page(HTMLParser):
    """The text that starts each element with an id, each tenant's cells, and the plots' lines."""

    def __init__(self, html):
        super().__init__()
        self.texts, self.cells, self.lines = {}, {}, []
        self.tag, self.attributes, self.tenant = None, {}, None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tag, self.attributes = tag, dict(attrs)
        if tag == "path" and self.attributes["class"] == "first":
            self.lines.append(self.attributes["d"])

    def handle_endtag(self, tag):
        self.tag, self.attributes = None, {}

    def handle_data(self, data):
        if self.tag == "bdi":
            self.tenant = data
        elif self.tag == "td":
            self.cells[self.tenant, self.attributes["data-label"]] = int(data.replace(",", ""))
        elif "id" in self.attributes:
            self.texts[self.attributes["id"]] = data


def browse(url, profile):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the path")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", "--no-proxy-server", *(f"--disable-{it}" for it in quiet)]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={profile}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [chromium, *flags, "--virtual-time-budget=1000", "--dump-dom", url]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE).stdout


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def figures(admin):
    """What the metrics say of each figure on the page."""
    text = admin.send("/metrics").body.decode()

    def value(pattern):
        return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", text, re.MULTILINE)))

    def of(tenant, name):
        return value(rf'plimsoll_tenant_(?=.*tenant="{tenant}"){name}')

    cells = {(tenant, label): of(tenant, name) for tenant in ("tenant", "neighbour") for label, name in COLUMNS.items()}
    return cells | {id: value(name + "{") for id, name in TOTALS.items()}


def test_the_page_shows_what_the_metrics_do_while_one_tenant_floods_and_another_has_been_served(tmp_path):
    (tmp_path / "admins").write_text(f"operator {ADMIN}\n")
    flags = ["--admin-listen", "127.0.0.1:0", "--admin-keys", str(tmp_path / "admins"), "--served-model-name", MARKUP]
    with serve_fixture("llama", *TINY, *flags) as server, ExitStack() as flood:
        admin = replace(server, url=server.admin_url, key=ADMIN)
        for _ in range(3):
            server.answer(TEXT, prompt="private " * 17, max_tokens=5, ignore_eos=True)
        for _ in range(8):
            connection = flood.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))
            body = json.dumps({"prompt": "a", "n": 128, "max_tokens": 700, "ignore_eos": True})
            connection.request("POST", TEXT, body, {"Authorization": f"Bearer {NEIGHBOUR}"})
        until(lambda: figures(admin)["neighbour", "Waiting"] > 7 * 128)
        until(lambda: any(it["inter_token"]["count"] for it in admin.send("/status.json").json()["history"]))

        before = figures(admin)
        html = browse(admin.url.replace("//", f"//any:{ADMIN}@"), tmp_path / "profile")
        after = figures(admin)

    page = Page(html)
    assert (page.texts["status"], page.texts["model"]) == ("ready", MARKUP) and "injected" not in page.texts
    assert not any(private in html for private in ("private", KEY, NEIGHBOUR))
    shown = page.cells | {id: int(page.texts[id].replace(",", "")) for id in TOTALS}
    assert shown.keys() == before.keys()
    # The neighbour runs one sequence at a time. Its pages rise and fall, and the rest go one way.
    swings = {("neighbour", "Pages"): 44, ("neighbour", "Cached"): 51, ("neighbour", "Running"): 1, "running": 1}
    for name, figure in shown.items():
        least, most = (0, swings[name]) if name in swings else sorted([before[name], after[name]])
        assert least <= figure <= most, (name, before[name], figure, after[name])
    assert shown["tenant", "Tokens out"] == 15 and shown["tenant", "Cached"] > 0 and shown["waiting"] > 0
    assert int(page.texts["rate"].replace(",", "")) > 0 and len(page.lines) == 3 and all(page.lines)
