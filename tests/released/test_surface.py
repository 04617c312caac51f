"""The `plimsoll` crate still has all that it was released with, and this comparison can tell."""

from pathlib import Path

import pytest

from surface import Surface

HERE = Path(__file__).resolve().parent

INSIDE = """
mod hidden {
    pub struct Request { pub prompt: u32 }
    pub enum Event { Started }
    pub trait Sink { fn send(&self); }
    pub struct Info { pub vocab: u32 }
    pub struct Engine(u8);
    impl Engine { pub fn info(&self) -> Option<Info> { None } pub fn stop(&self) {} }
}
pub use hidden::*;
"""
FACADE = "pub mod embed { pub use inside::{Engine, Event, Request, Sink}; }"


def test_nothing_that_was_released_is_lost():
    now = Surface(HERE.parents[1], "plimsoll").lines
    released = [line for path in HERE.glob("*/surface.txt") for line in path.read_text().splitlines()]
    lost = [line for line in released if line not in now]
    assert released and not lost, "a program written against a release relies on:\n" + "\n".join(lost)


def surface(root, inside):
    """Of a façade over a crate with this source."""
    package = "[package]\nname = '{}'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n".format
    (root / "inside").mkdir(parents=True)
    (root / "inside/Cargo.toml").write_text(package("inside"))
    (root / "inside/lib.rs").write_text("#![allow(dead_code)]" + inside)
    (root / "Cargo.toml").write_text(package("facade") + "[workspace]\n[dependencies]\ninside.path = 'inside'\n")
    (root / "lib.rs").write_text(FACADE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARGO_TARGET_DIR", str(root / "target"))
        return Surface(root, "facade").lines


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return surface(tmp_path_factory.mktemp("before"), INSIDE)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("pub prompt: u32", "pub prompt: u32, pub priority: u8", "Request has only the fields [prompt], as plain"),
        ("pub prompt: u32", "pub prompt: u32, priority: u8", "Request has only the fields [prompt], as plain"),
        ("Started", "Started, Paused", "Event has only the variants Started"),
        ("pub fn stop(&self) {}", "", "Engine::stop(&Self)"),
        ("fn send(&self);", "fn send(&self); fn flush(&self);", "Sink needs only send"),
        ("pub vocab: u32", "pub vocab: u64", "Info.vocab: u32"),
        ("Engine(u8)", "Engine(std::cell::Cell<u8>)", "Engine is Sync"),
    ],
)
def test_a_planted_break_loses_its_line(before, tmp_path, old, new, lost):
    assert lost in before - surface(tmp_path, INSIDE.replace(old, new))


def test_moving_and_growing_loses_nothing(before, tmp_path):
    grown = INSIDE.replace("hidden", "elsewhere").replace("pub vocab", "pub stages: u8, pub vocab")
    assert before < surface(tmp_path, grown.replace("pub fn stop", "pub fn pace(&self) {} pub fn stop"))
