#!/usr/bin/env python3
"""Prints what a program can use of a crate, one fact a line, from rustdoc's JSON.

A later release keeps every line of an earlier one. A struct that can be built, an enum that can be matched and a trait
that can be implemented each have a line that lists all their parts, so that line is lost when they gain one. Items go
by their own names, wherever they are defined, so moving one loses nothing.
"""

import argparse
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from signatures import Signatures

Json = Any
# The others are unstable, and change with the compiler.
AUTO_TRAITS = {"Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"}


@dataclass
class Item:
    crate: Json
    json: Json

    @property
    def kind(self) -> str:
        return next(iter(self.json["inner"]))

    @property
    def inner(self) -> Json:
        return self.json["inner"][self.kind]

    @property
    def name(self) -> str:
        return self.json["name"]

    def parts(self, numbers: list[int | None]) -> list["Item"]:
        return [Item(self.crate, self.crate["index"][str(number)]) for number in numbers if number is not None]


class Workspace:
    """Documents a crate when something leads into it."""

    def __init__(self, root: Path, package: str) -> None:
        self.root, self.package = root, package
        metadata = json.loads(self.cargo("metadata", "--no-deps", "--format-version=1"))
        self.target = Path(metadata["target_directory"])
        self.members = {member["name"].replace("-", "_"): member["name"] for member in metadata["packages"]}
        self.crates: dict[str, Json] = {}

    def cargo(self, *arguments: str) -> bytes:
        environment = os.environ | {"RUSTDOC": str(Path(__file__).resolve().with_name("rustdoc"))}
        return subprocess.check_output(["cargo", *arguments], cwd=self.root, env=environment)

    def module(self, name: str) -> Item:
        if name not in self.crates:
            output = self.target / "doc" / f"{name}.json"
            output.unlink(missing_ok=True)
            # With the first package each time, so that dependencies keep their features.
            self.cargo("doc", "--quiet", "--no-deps", "--lib", "-p", self.package, "-p", self.members[name])
            self.crates[name] = json.loads(output.read_bytes())
        crate = self.crates[name]
        return Item(crate, crate["index"][str(crate["root"])])

    def find(self, crate: Json, number: int) -> Item | None:
        """The definition of what `crate` calls `number`, unless it is hidden, a macro or from another workspace."""
        if str(number) in crate["index"]:
            return Item(crate, crate["index"][str(number)])
        wanted = crate["paths"].get(str(number))
        if not wanted or wanted["path"][0] not in self.members or wanted["kind"] == "macro":
            return None
        home = self.module(wanted["path"][0]).crate
        same = (n for n, it in home["paths"].items() if (it["path"], it["kind"]) == (wanted["path"], wanted["kind"]))
        return next((Item(home, home["index"][n]) for n in same if n in home["index"]), None)


class Surface:
    def __init__(self, root: Path, package: str) -> None:
        self.workspace = Workspace(root, package)
        self.lines: set[str] = set()
        self.named: list[Item] = []
        self.export(package, self.workspace.module(package))
        seen, pending = set(), [(item, True) for item in self.named]
        for item, is_named in pending:
            if id(item.json) not in seen:
                seen.add(id(item.json))
                show = Signatures()
                self.lines.update(facts(item, is_named, show))
                mentioned = (self.workspace.find(item.crate, number) for number in show.mentioned)
                pending.extend((found, False) for found in mentioned if found)

    def export(self, path: str, item: Item) -> None:
        if item.kind != "module":
            self.lines.add(f"{path} is the {item.kind} {item.name}")
            self.named.append(item)
            return
        for part in item.parts(item.inner["items"]):
            if part.kind != "use":
                self.export(f"{path}::{part.name}", part)
            elif found := self.workspace.find(part.crate, part.inner["id"]):
                self.export(path if part.inner["is_glob"] else f"{path}::{part.inner['name']}", found)
            elif known := part.crate["paths"].get(str(part.inner["id"])):
                self.lines.add(f"{path}::{part.inner['name']} is the {known['kind']} {known['path'][-1]}")


def facts(item: Item, is_named: bool, show: Signatures) -> Iterator[str]:
    """Of an item that has no path, a program can only read fields and call methods."""
    name, inner = item.name, item.inner
    if item.kind not in ("struct", "enum", "trait"):
        yield from member("", item, show)
        return
    if is_named:
        yield f"{item.kind} {name}{show.generics(inner['generics'])}"
    if item.kind == "struct":
        yield from fields(name, item, is_named, show)
    elif item.kind == "enum" and is_named:
        variants = item.parts(inner["variants"])
        if is_exhaustive(item) and not inner["has_stripped_variants"]:
            yield f"{name} has only the variants {', '.join(variant.name for variant in variants)}"
        for variant in variants:
            yield f"{name}::{variant.name} is a variant"
            yield from fields(f"{name}::{variant.name}", variant, True, show)
    elif item.kind == "trait":
        if not is_named:
            return
        parts = item.parts(inner["items"])
        needed = sorted(part.name for part in parts if not is_provided(part))
        yield f"{name} needs only {', '.join([show.bounds(inner['bounds']), *needed]).lstrip(', ')}"
        if inner["is_dyn_compatible"]:
            yield f"{name} can be dyn"
        for part in parts:
            yield from member(f"{name}::", part, show)
    for block in item.parts(inner.get("impls") or inner.get("implementations", [])):
        # A trait's arguments, as in `From<Fault>`, give a program no value of their type.
        yield from implementation(block, Signatures() if block.inner["trait"] else show)


def fields(name: str, item: Item, is_named: bool, show: Signatures) -> Iterator[str]:
    form = item.inner["kind"]
    kind, inner = (form, []) if isinstance(form, str) else next(iter(form.items()))
    numbers = inner if isinstance(inner, list) else inner["fields"]
    is_whole = None not in inner if isinstance(inner, list) else not inner["has_stripped_fields"]
    parts = item.parts(numbers)
    if is_named and is_whole and is_exhaustive(item):
        yield f"{name} has only the fields [{', '.join(sorted(part.name for part in parts))}], as {kind}"
    for part in parts:
        yield f"{name}.{part.name}: {show.type(part.inner)}"


def implementation(block: Item, show: Signatures) -> Iterator[str]:
    inner = block.inner
    if inner["blanket_impl"] or inner["is_negative"]:
        return
    owner = show.type(inner["for"])
    if inner["is_synthetic"]:
        if (trait := show.name(inner["trait"])) in AUTO_TRAITS:
            yield f"{owner} is {trait}"
    elif inner["trait"]:
        if show.name(inner["trait"]) != "StructuralPartialEq":
            yield f"{owner} is {show.path(inner['trait'])} {show.generics(inner['generics'])}".rstrip()
        for part in block.parts(inner["items"]):
            if part.kind == "assoc_type":
                yield from member(f"{owner}::", part, show)
    else:
        for part in block.parts(inner["items"]):
            yield from member(f"{owner}::", part, show)


def member(owner: str, item: Item, show: Signatures) -> Iterator[str]:
    name, inner = owner + item.name, item.inner
    if item.kind == "function":
        header = inner["header"]
        manner = "".join(f" {word}" for word in ("async", "unsafe") if header[f"is_{word}"])
        yield f"{name}{show.generics(inner['generics'])}{show.function(inner['sig'])}{manner}"
        if header["is_const"]:
            yield f"{name} is const"
    else:
        yield f"{name}: {show.type(inner['type']) if inner['type'] else show.bounds(inner['bounds'])}"


def is_exhaustive(item: Item) -> bool:
    return "non_exhaustive" not in item.json["attrs"]


def is_provided(item: Item) -> bool:
    return bool(item.inner[{"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[item.kind]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    print("\n".join(sorted(Surface(parser.parse_args().checkout, "plimsoll").lines)))
