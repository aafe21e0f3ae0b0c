"""Checks antiphon on a GPU, from a plain copy of the tree: no pip, no network and no checkpoints.

Each part runs in a process of its own, so that a fault in one kernel cannot hide the others' results. Parts may be
run one at a time: the report holds the latest result of each. `--only first` gives the most telling results in under
eight minutes. Without a GPU it is a rehearsal, and says so.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODEL_PARTS = ("minicpm-o", "personaplex", "easymagpie", "voicechat")
CODEC_PARTS = ("token2wav", "mimi", "codecs")
CALL_PARTS = (
    "personaplex-30s",
    "personaplex-full",
    "minicpm-o-30s",
    "minicpm-o-30s-bf16",
    "minicpm-o-full",
    "minicpm-o-camera",
    "voicechat-2min",
    "voicechat-full",
)
PARTS = (
    *("kernels", "session", "graphs", "speech", *MODEL_PARTS, "flashinfer"),
    *("probe", *CALL_PARTS, "first-audio", "bench", "decoding", "profile", "plan"),
    *("policy", *CODEC_PARTS, "voice"),
)
PART_SECONDS = 560
# The rounds of `first`, each with its seconds. Parts that are not judged on time share the card.
FIRST = ((("kernels", "graphs", "speech"), 190), (("probe",), 280))
NOT_MEASURED = 77  # a part's exit status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help=f"first, or some of {','.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu-check")
    arguments = parser.parse_args()
    parts = arguments.only.split(",") if arguments.only else PARTS
    if unknown := set(parts) - {"first", *PARTS}:
        parser.error(f"there is no part {min(unknown)}: the parts are first, {', '.join(PARTS)}")
    rounds = [each for part in parts for each in (FIRST if part == "first" else [((part,), PART_SECONDS)])]

    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        environment = _environment(Path(scratch))
        passed: list[bool] = []
        for together, seconds in rounds:
            # Kernels that are tuned on a shared card are timed wrongly, so those choices are not kept.
            own = environment | {"XDG_CACHE_HOME": scratch} if len(together) > 1 else environment
            with ThreadPoolExecutor(len(together)) as threads:
                passed += threads.map(partial(_run_part, seconds, own, scratch, arguments.folder), together)
            _write_report(arguments.folder)
    print(f"{_targets(arguments.folder)}wrote {arguments.folder / 'report.md'}")
    return int(not all(passed))


def _write_report(folder: Path) -> None:
    sections = (folder / f"{part}.part" for part in PARTS)
    text = "\n".join(s.read_text() if s.exists() else f"## {s.stem}: not run\n" for s in sections)
    (folder / "report.md").write_text(_targets(folder) + text)


def _targets(folder: Path) -> str:
    files = (folder / f"{part}.json" for part in PARTS)
    rows = [row for file in files if file.exists() for row in json.loads(file.read_text())]
    markdown = runpy.run_path(str(ROOT / "profiling" / "tables.py"))["markdown"]
    method = "Live calls are probed for 10 s, with contexts filled so that the probe ends each call."
    return f"## Targets for one H100\n\n{method}\n\n{markdown(rows)}\n\n" if rows else ""


def _environment(scratch: Path) -> dict[str, str]:
    """Lays the folders out as the one package that pip would install."""
    (scratch / "antiphon").mkdir()
    for entry in [
        *(ROOT / "runtime").iterdir(),
        *(ROOT / n for n in ("kernels", "model_defs", "profiling", "scheduler")),
    ]:
        (scratch / "antiphon" / entry.name).symlink_to(entry)
    paths = [str(scratch), os.environ.get("PYTHONPATH", ""), "" if find_spec("vllm") else str(ROOT / "build" / "vllm")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _run_part(seconds: int, environment: dict[str, str], scratch: str, folder: Path, part: str) -> bool:
    """Runs a part. It writes straight to its section, so what it has found outlasts whatever stops it."""
    print(f"running {part} ...", flush=True)
    section, unfinished = folder / f"{part}.part", f"## {part}: UNFINISHED\n\n"
    section.with_suffix(".json").unlink(missing_ok=True)
    section.write_text(unfinished)
    started = time.monotonic()
    command = [sys.executable, "-P", "-u", "-m", "antiphon.profiling.gpu_check.parts", part, str(folder.resolve())]
    with section.open("a") as output:
        try:
            ran = subprocess.run(command, env=environment, cwd=scratch, stdout=output, stderr=output, timeout=seconds)
            verdict = {0: "done", NOT_MEASURED: "not measured"}.get(ran.returncode, "FAILED")
        except subprocess.TimeoutExpired:
            verdict = "STOPPED"
    found = section.read_text(errors="replace").removeprefix(unfinished)
    section.write_text(f"## {part}: {verdict} ({time.monotonic() - started:.0f} s)\n\n{found}")
    print(section.read_text(), flush=True)
    return verdict in ("done", "not measured")


if __name__ == "__main__":
    sys.exit(main())
