"""`plimsoll lsp` under Neovim, set up as the manual says, and the TextMate grammar in a real highlighter."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from babi.highlight import Grammars, highlight_line

from servers import PATIENCE, TARGET, TESTS

ROOT = TESTS.parent
PLIMSOLL = TARGET / "debug" / "plimsoll"


@pytest.mark.skipif(not shutil.which("nvim"), reason="needs Neovim, which tests/programs installs")
def test_an_editor_opens_the_incident_gets_the_error_applies_the_fix_and_gets_none(tmp_path: Path) -> None:
    folder = shutil.copytree(ROOT / "models/glm-5-3", tmp_path / "spécs 100%")
    spec, settings = folder / "incident.plim", tmp_path / "init.lua"
    settings.write_text(re.findall(r"```lua\n(.*?)```", (ROOT / "docs/editors.md").read_text(), re.DOTALL)[0])
    original, script = spec.read_text(), TESTS / "clients/editor.lua"
    editor = subprocess.run(
        ["nvim", "--headless", "-n", "-i", "NONE", "-u", settings, spec, "-S", script],
        env={"HOME": str(tmp_path), "PATH": f"{PLIMSOLL.parent}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert editor.returncode == 0, editor.stdout + editor.stderr
    seen = json.loads(editor.stdout)

    [error] = seen["opened"]
    assert (error["code"], error["severity"], error["marked"]) == ("pool-too-small", 1, "681_280 tokens")
    assert "22,956 pages short" in error["message"]
    assert seen["actions"] == ["Write `kv_pool = 1_048_576 tokens` in `prefill`", "Write `context = 681_280 tokens`"]
    assert not seen["fixed"] and seen["fixed_text"] == original.replace("681_280", "1_048_576")
    assert "1,048,576 tokens in 65,536 pages" in seen["hover"] and "decode:" not in seen["hover"]
    assert seen["unsupported"] == -32601

    assert seen["typed"][0]["marked"] == "bf1" and {"bf16", "f32"} <= set(seen["completions"])
    assert '  served_as = ["🙂"]\n  precision = bf16\n' in seen["formatted_text"]
    subprocess.run([PLIMSOLL, "fmt", "--check", spec], check=True)
    subprocess.run([PLIMSOLL, "check", spec], check=True)

    assert seen["unsaved"][0]["marked"] == 'use "model.plim"' and "`vocal`" in seen["unsaved"][0]["message"]


def scopes(text: str) -> list[tuple[str, str]]:
    """Each piece of text that is not blank, with the first two parts of its innermost scope."""
    compiler = Grammars(str(ROOT / "editors")).compiler_for_scope("source.plim")
    state, found = compiler.root_state, []
    for number, line in enumerate(text.splitlines(keepends=True)):
        state, regions = highlight_line(compiler, state, line, number == 0)
        found += [(line[each.start : each.end].strip(), ".".join(each.scope[-1].split(".")[:2])) for each in regions]
    return [(piece, scope) for piece, scope in found if piece]


def test_the_grammar_tells_words_apart_by_where_they_stand() -> None:
    found = scopes("""plimsoll 1 use "a#b"  # note = 1
        deployment glm-5.3 extends base { any_key = word inner { size = 128Ki tokens next = 1e-5 } }
        layers 0..3, 6..75 step 4 { device = h100 * 8 new = call(12.5%, [item]) }""")
    expected = {
        "keyword.control": ["plimsoll", "use", "extends", "step"],
        "string.quoted": ['"', "a#b", '"'],
        "comment.line": ["# note = 1"],
        "storage.type": ["deployment", "inner", "layers"],
        "entity.name": ["glm-5.3", "base"],
        "variable.other": ["any_key", "size", "next", "device", "new"],
        "constant.language": ["word", "h100", "item"],
        "constant.numeric": ["1", "128", "1e-5", "0", "3", "6", "75", "4", "8", "12.5"],
        "keyword.other": ["Ki tokens", "%"],
        "support.function": ["call"],
    }
    assert {name: [piece for piece, scope in found if scope == name] for name in expected} == expected


def test_the_grammar_leaves_only_punctuation_of_the_shipped_specs_plain() -> None:
    text = "".join(path.read_text() for path in ROOT.glob("models/*/*.plim"))
    plain = "".join(piece for piece, scope in scopes(text) if scope == "source.plim")
    assert plain and set(plain) <= set("{}()[],; ")
