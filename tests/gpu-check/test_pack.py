"""What the packer puts in, where it writes, and its limit. Small programs stand in for the binaries."""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

import pack
from pack import LIMIT_BYTES, MIB


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, check=False)


@pytest.fixture
def packer(tmp_path, monkeypatch):
    """Runs pack.py with a cargo that builds into a folder of its own, and returns the archive."""
    target, cargo, out = tmp_path / "elsewhere", tmp_path / "cargo", tmp_path / "new/folder/check.tar.xz"
    target.mkdir()
    cargo.write_text(f"""#!{sys.executable}
import json, shutil, sys
for flag, name in zip(sys.argv, sys.argv[1:]):
    if flag == "--bin":
        print(json.dumps({{"executable": shutil.copy({shutil.which("false")!r}, "{target}/" + name)}}))
""")
    cargo.chmod(0o755)
    monkeypatch.setenv("CARGO", str(cargo))

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["pack.py", "--out", str(out), *flags])
        pack.main()
        return out

    return run


def members(archive, folder):
    with tarfile.open(archive) as tar:
        return {parts[2] for name in tar.getnames() if (parts := name.split("/"))[1:2] == [folder] and parts[2:]}


def unpacked(archive):
    assert python("-m", "tarfile", "-e", archive, archive.parent).returncode == 0
    return archive.parent / "gpu-check/run.py"


def test_only_what_the_steps_need_is_built_and_packed(packer, tmp_path):
    archive = packer("--only", "llama-8b")
    assert (members(archive, "bin"), members(archive, "reference")) == ({"llama-8b"}, set())
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["llama-8b"]
    archive = packer("--only", "parity qwen3_f32")
    assert (members(archive, "bin"), members(archive, "reference")) == ({"fixture-gpu"}, {"qwen3"})


def test_python_alone_unpacks_and_runs_the_packed_steps(packer, tmp_path):
    script, report = unpacked(packer("--only", "bench llama-")), tmp_path / "made/report.json"
    refused = python(script, "--only", "parity")
    assert refused.returncode == 2 and "no step's name contains 'parity'" in refused.stderr
    assert python(script, "--report", report).returncode == 1
    found = [(step["name"], step["detail"]) for step in json.loads(report.read_text())["steps"]]
    assert found == [("bench llama-8b", "Failed: exit status 1"), ("bench llama-1b", "Failed: exit status 1")]


def test_a_run_outlives_its_reader(packer, tmp_path):
    script, report = unpacked(packer("--only", "bench llama-")), tmp_path / "report.json"
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run(
        [sys.executable, script, "--report", report], stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (1, b"") and len(json.loads(report.read_text())["steps"]) == 2


def test_checkpoints_give_way_to_the_limit_and_come_from_a_checkout(packer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pack, "tree_bytes", lambda _: LIMIT_BYTES - MIB // 2)
    archive = packer("--only", "selftest fixture llama$")
    assert archive.stat().st_size < MIB // 2 and members(archive, "reference") == set()
    assert "it has no checkpoints" in capsys.readouterr().out
    run = [unpacked(archive), "--report", tmp_path / "report.json"]
    refused = python(*run, "--checkout", tmp_path)
    assert refused.returncode == 2 and "--checkout a checkout that has llama" in refused.stderr
    for ran in python(*run, cwd=pack.HERE), python(*run, "--checkout", pack.ROOT, cwd=tmp_path):
        assert "FAILED selftest fixture llama: Failed: exit status 1" in ran.stdout


def test_over_the_limit_no_archive_is_left(packer, monkeypatch):
    archive = packer("--only", "llama-8b")
    tree = 60 * MIB - archive.stat().st_size // 2
    monkeypatch.setattr(pack, "tree_bytes", lambda _: tree)
    with pytest.raises(SystemExit, match="under 60 MiB together"):
        packer("--only", "llama-8b")
    assert not archive.exists()


def test_a_failed_build_or_a_missing_binary_is_an_error(packer, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="cannot strip .*llama-8b"):
        packer("--only", "llama-8b", "--binaries", str(tmp_path))
    monkeypatch.setenv("CARGO", "false")
    with pytest.raises(SystemExit, match="the build failed"):
        packer()


def test_the_tree_is_what_travels_with_or_without_git(tmp_path):
    files = {".gitignore": "/target\n", "tracked": "a" * 100, "new": "b" * 20, "target/CACHEDIR.TAG": "c" * 5_000}
    (tmp_path / "target").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert pack.tree_bytes(tmp_path) == 128
    for arguments in ["init"], ["add", "tracked"]:
        subprocess.run(["git", *arguments], cwd=tmp_path, check=True, capture_output=True)
    assert pack.tree_bytes(tmp_path) == 128


def test_this_tree_leaves_room_for_the_binaries():
    """The README has their size. This fails when the tree grows, and not on the day that a card comes."""
    assert pack.tree_bytes(pack.ROOT) < LIMIT_BYTES - 12 * MIB
