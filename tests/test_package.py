"""The package as a user installs it."""

import json
import os
import re
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import antiphon
from antiphon import modeling
from antiphon.model_defs.registry import MODELS

ROOT = Path(__file__).parents[1]
FOLDERS = ("runtime", "kernels", "model_defs", "profiling", "scheduler")


def test_every_folder_of_source_is_a_package():
    folders = {path.parent for name in FOLDERS for path in (ROOT / name).rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").is_file()] == []


def test_the_package_and_the_project_have_one_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == antiphon.__version__


@pytest.mark.parametrize(("module", "page"), [(antiphon, "reference/api.md"), (modeling, "adding-a-model.md")])
def test_every_public_name_exists_and_is_in_the_manual(module, page):
    manual = (ROOT / "docs" / page).read_text()
    for name in module.__all__:
        assert getattr(module, name).__name__ == name
        assert re.search(rf"\b{name}\b", manual), name


def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


def test_no_shipped_code_uses_mock():
    assert [path for path in sources(*FOLDERS) if "unittest" in path.read_text()] == []


def test_the_server_touches_no_other_objects_private_names():
    private = re.compile(r"(?<!self)(?<!super\(\))(?<!ray)\._(?!_|replace\(|exit\()\w+")
    used = [found for path in sources("runtime/server") for found in private.findall(path.read_text())]
    assert used == ["._advertised_rwnd"]  # aiortc has no public way to bound a data channel's unfinished message


def test_the_runtime_and_the_general_tools_name_no_model():
    """Apart from the benchmarks' list, and Moshi's protocol, which has the model's name."""
    named = re.compile("|".join(f'"{name}"' for name in MODELS if name != "moshi"))
    files = sources("runtime", "profiling/load", "profiling/trace", "profiling/costs")
    assert {path.relative_to(ROOT).as_posix() for path in files if named.search(path.read_text())} == {
        "profiling/costs/cost_tables.py",
        "runtime/cli/__init__.py",
    }


def test_the_servers_own_process_imports_no_torch():
    script = "import sys, antiphon.cli.serve; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-Pc", script], check=True)


@pytest.mark.parametrize("model", ["cascade", "minicpm-o", "personaplex", "voicechat"])
def test_tiny_weights_need_only_what_a_bare_gpu_machine_has(tmp_path, model):
    absent = [
        "av",
        "huggingface_hub",
        "nvtx",
        "onnx",
        "onnxruntime",
        "piper",
        "pyloudnorm",
        "sentencepiece",
        "silero_vad",
        "sounddevice",
        "soundfile",
        "soxr",
        "triton",
        "yaml",
    ]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import antiphon, numpy
with antiphon.Runtime("{model}", weights="tiny", device="cpu") as runtime, runtime.open(seed=0) as session:
    if runtime._backend.model.takes("text"):
        session.send("Hi")
    session.send(numpy.full(9000, 0.1), rate=runtime._backend.model.input_rate)
    session.send(None)
    print(*(type(event).__name__ for event in session), session.done.error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert {"Text", "Audio", "Done", "None"} <= set(printed)


@pytest.mark.full
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_talk_works_outside_the_checkout(route, tmp_path):
    """Of the last commit. The new environment borrows this one's libraries, but not its editable antiphon."""

    def call(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, text=True)

    call(sys.executable, "-m", "venv", "env")
    (next(tmp_path.glob("env/lib/*/site-packages")) / "libraries.pth").write_text(site.getsitepackages()[0])
    source = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        call("git", "clone", "--quiet", str(ROOT), "clone")
        call(sys.executable, "-m", "build", "--outdir", ".", "clone")
        source = str(next(tmp_path.glob("*.whl")))
    call("env/bin/pip", "install", "--quiet", "--no-deps", "--ignore-installed", source)
    assert call("env/bin/python", "-c", "import antiphon.kernels as k; print(k.__file__)").startswith(str(tmp_path))
    call("env/bin/antiphon", "say", "What is the capital of France?", "-o", "question.wav", "--seed", "0")
    assert "Paris" in json.loads(call("env/bin/antiphon", "talk", "question.wav", "--json", "--seed", "0"))["reply"]
