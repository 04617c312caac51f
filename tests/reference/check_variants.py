#!/usr/bin/env python3
"""Parity at other dimensions than the stored checkpoints', on the CPU and on the GPU simulator.

For each family it draws a checkpoint, imports its spec, builds it at bf16 and f32 for both devices
and runs parity.py. Run it after tests/run, with a Python that has torch and transformers.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import transformers

import make_reference

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "clients"))
from servers import TARGET, TESTS, serve

CRATE = TARGET.resolve() / "tmp" / "variants"
DEVICES = {"cpu": "cpu(memory = 2 GiB)", "gpu": "h100"}


def draw(family: str, variant: int) -> Path:
    """Writes a checkpoint, its expected answers and its imported spec."""
    folder = CRATE / f"{family}_{variant}"
    options = argparse.Namespace(family=family, out_dir=folder, seed=variant, prompt_seed=None, variant=variant)
    make_reference.make_tiny(options)
    spec = subprocess.check_output([TARGET / "debug" / "plimsoll", "import", folder, "--name", "model"])
    (folder / "model.plim").write_bytes(spec)
    return folder


def deploy(folder: Path) -> list[str]:
    """Writes the checkpoint's deployments, and gives their names."""
    spec, names = 'plimsoll 1\nuse "model.plim"\n', []
    for device, written in DEVICES.items():
        for precision in ("bf16", "f32"):
            names.append(f"{folder.name}_{device}_{precision}")
            spec += f"deployment {names[-1]} {{\nmodel = model\ncontext = 512 tokens\nprecision = {precision}\n"
            spec += f"worker {{\ndevice = {written}\nkv_pool = 2 windows\nchunk = 128 tokens\nbatch = 32\n}}\n}}\n"
    (folder / "deployment.plim").write_text(spec)
    return names


def build(deployments: dict[str, Path]) -> Path:
    """One binary with every deployment, chosen by FIXTURE."""
    runtime = TESTS.parent / "runtime"
    (CRATE / "Cargo.toml").write_text(
        "[package]\nname = 'variants'\nedition = '2024'\n[workspace]\n[[bin]]\nname = 'variants'\npath = 'main.rs'\n"
        f"[dependencies]\nplimsoll = {{ path = '{runtime}', features = ['cuda'] }}\n"
        "[profile.dev]\ndebug = false\n[profile.dev.package.plimsoll-cpu]\nopt-level = 3\n"
    )
    shutil.copy(TESTS.parent / "Cargo.lock", CRATE)
    arms = "".join(
        f'"{name}" => plimsoll::engine!("{folder.name}/deployment.plim", "{name}"),\n'
        for name, folder in deployments.items()
    )
    (CRATE / "main.rs").write_text(
        "fn main() -> std::process::ExitCode {\n"
        f'plimsoll::__private::main(match &*std::env::var("FIXTURE").unwrap() {{\n{arms}_ => unreachable!() }})\n}}\n'
    )
    subprocess.run(["cargo", "build"], cwd=CRATE, env={**os.environ, "CARGO_TARGET_DIR": str(TARGET.resolve())}, check=True)
    return TARGET / "debug" / "variants"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", type=int, nargs="+", help="any numbers above 0: each selects dimensions")
    variants = parser.parse_args().variants
    transformers.logging.set_verbosity_error()
    folders = [draw(family, variant) for variant in variants for family in make_reference.FAMILIES]
    deployments = {name: folder for folder in folders for name in deploy(folder)}
    binary, failed = build(deployments), 0
    for name, folder in deployments.items():
        environment = {"FIXTURE": name, "LD_LIBRARY_PATH": str(TARGET / "debug")}
        with serve(binary, ["--weights", str(folder)], environment) as server:
            print(name, flush=True)
            command = [sys.executable, str(TESTS / "acceptance" / "parity.py"), server.url, str(folder / "expected.json")]
            command += ["--key", server.key, *(["--f32"] if name.endswith("f32") else [])]
            failed += subprocess.run(command, check=False).returncode != 0
    print(f"{len(deployments) - failed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
