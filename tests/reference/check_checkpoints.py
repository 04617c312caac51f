#!/usr/bin/env python3
"""Holds any checkpoints that have an expected.json to it, on the CPU and on the GPU simulator.

It imports each, builds it at bf16 and f32 for both devices, and runs `selftest`, parity.py and, at
bf16, isolation.py. Run it after tests/run, which installs NVRTC.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "clients"))
from servers import TARGET, TESTS, serve

WORK = TARGET.resolve() / "tmp" / "imported"
DEVICES = {"cpu": "cpu(memory = 16 GiB)", "gpu": "h100"}
OTHER_KEY = "the-key-of-a-second-tenant"


def build(profile: str, kind: str, name: str) -> Path:
    """Builds a target with the features that tests/run uses, and gives its executable."""
    command = ["cargo", "build", "--workspace", "--all-features", "--profile", profile, kind, name]
    environment = {**os.environ, "IMPORTED_DEPLOYMENTS": str(WORK / "deployments.rs")}
    output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], cwd=TESTS, env=environment)
    built = [message for message in map(json.loads, output.splitlines()) if message.get("executable")]
    return Path(next(message["executable"] for message in built if message["target"]["name"] == name))


def write(path: Path, text: str) -> None:
    """Leaves a file that has this text alone, so that nothing is built again."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def deploy(plimsoll: Path, folder: Path, devices: list[str]) -> dict[str, Path]:
    """Writes the checkpoint's spec, and gives each of its deployments' names with that file."""
    spec = subprocess.check_output([plimsoll, "import", folder, "--name", "model"], text=True)
    names = {f"{folder.name}_{device}_{precision}": (device, precision) for device in devices for precision in ("bf16", "f32")}
    for name, (device, precision) in names.items():
        spec += f"deployment {name} {{\nmodel = model\ncontext = 1_024 tokens\nprecision = {precision}\n"
        spec += f"worker {{\ndevice = {DEVICES[device]}\nkv_pool = 8 windows\nchunk = 200 tokens\nbatch = 32\n}}\n}}\n"
    write(WORK / f"{folder.name}.plim", spec)
    return dict.fromkeys(names, WORK / f"{folder.name}.plim")


def failures(binary: Path, name: str, folder: Path) -> list[str]:
    """The checks that a deployment fails."""
    environment = {"FIXTURE": name, "LD_LIBRARY_PATH": str(binary.parent)}
    weights = ["--weights", str(folder)]
    tested = subprocess.run([binary, "selftest", *weights], env={**os.environ, **environment}, text=True, capture_output=True, check=False)
    if tested.returncode != 0:
        print(tested.stdout, tested.stderr)
        return ["selftest"]
    with serve(binary, weights, environment, f"second {OTHER_KEY}\n") as server:
        scripts = {"parity.py": [str(folder / "expected.json"), *(["--f32"] if name.endswith("f32") else [])]}
        scripts |= {"isolation.py": ["--other-key", OTHER_KEY]} if name.endswith("bf16") else {}
        commands = {
            script: [sys.executable, str(TESTS / "acceptance" / script), server.url, "--key", server.key, *arguments]
            for script, arguments in scripts.items()
        }
        return [script for script, command in commands.items() if subprocess.run(command, check=False).returncode != 0]


def check(folders: list[Path], devices: list[str], profile: str) -> bool:
    """Whether every deployment of these checkpoints passes."""
    WORK.mkdir(parents=True, exist_ok=True)
    plimsoll = build(profile, "--bin", "plimsoll")
    deployments = [(name, spec, folder) for folder in folders for name, spec in deploy(plimsoll, folder, devices).items()]
    engines = ", ".join(f'plimsoll::engine!({json.dumps(str(spec))}, "{name}")' for name, spec, _ in deployments)
    write(WORK / "deployments.rs", f"[{engines}]")
    binary, failed = build(profile, "--test", "imported"), []
    for name, _, folder in deployments:
        print(f"== {name}", flush=True)
        failed += [f"{name}: {failure}" for failure in failures(binary, name, folder)]
    print(*(f"FAILED {line}" for line in failed), f"{len(deployments)} deployments, {len(failed)} failures", sep="\n")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--only", choices=DEVICES, help="one device")
    parser.add_argument("--profile", default="dev", help="Cargo's")
    options = parser.parse_args()
    folders = [folder.resolve() for folder in options.folders]
    sys.exit(not check(folders, [options.only] if options.only else list(DEVICES), options.profile))


if __name__ == "__main__":
    main()
