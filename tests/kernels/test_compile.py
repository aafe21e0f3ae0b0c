"""Compiles every Triton kernel for H100 and GB200, as the public functions launch it. Needs no GPU."""

import ast
import pkgutil
import re
import subprocess
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import launches
import pytest
import torch

from antiphon import kernels
from antiphon.kernels import _tuning

triton = pytest.importorskip("triton")

SHARED_BYTES = 227 * 1024  # per block, on both cards
GROUPS = [module.name for module in pkgutil.iter_modules(launches.__path__)]


def launched_in(files):
    """The names in every `name[grid](...)` of these kernel files."""
    return {
        node.func.value.id
        for path in Path(kernels.__file__).parent.glob("*.py")
        if path.stem in files
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript) and isinstance(node.func.value, ast.Name)
    }


@pytest.fixture(params=[90, 100], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Turns each launch into a compilation for the card, by Triton's own launch path, and collects the results."""
    if kernels.backends("cpu", torch.float32)["sample"] != "torch":
        pytest.skip("the interpreter compiles nothing")
    target = triton.backends.compiler.GPUTarget("cuda", request.param, 32)
    card = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=card))
    monkeypatch.setattr(_tuning, "architecture", lambda _: request.param)
    results, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        results[kernel.hash] = kernel

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for found in pkgutil.iter_modules(kernels.__path__):
        if hasattr(module := import_module(f"antiphon.kernels.{found.name}"), "use_triton"):
            monkeypatch.setattr(module, "use_triton", lambda _: True)
    return results


def assert_all_fit(compiled, cubin):
    problems = []
    for kernel in compiled.values():
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        stack, facts = int(re.search(r"STACK:(\d+)", usage)[1]), kernel.metadata
        if stack or facts.shared > SHARED_BYTES:
            problems.append(f"{kernel.name} {kernel.src.constants}, {facts.num_warps} warps: {stack=}, {facts.shared=}")
    assert not problems, "\n".join(problems)


def test_every_kernel_file_is_launched():
    covered = {name for group in GROUPS for name in import_module(f"launches.{group}").KERNELS}
    assert not launched_in({path.stem for path in Path(kernels.__file__).parent.glob("*.py")} - covered)


def test_every_kernel_has_launch_settings_and_every_reference_is_checked():
    named = kernels.backends("cpu", torch.float32)
    for path in Path(kernels.__file__).parent.glob("[a-z]*.py"):
        members = vars(import_module(f"antiphon.kernels.{path.stem}"))
        assert all(isinstance(members[name], _tuning.Tuned) for name in launched_in({path.stem}))
        assert all(name in named for name in members if f"{name}_reference" in members)


@pytest.mark.parametrize("group", GROUPS)
def test_every_kernel_compiles_once_and_fits(compiled, tmp_path, group):
    launcher = import_module(f"launches.{group}")
    launcher.run(rows=64)
    large = set(compiled)
    launcher.run(rows=1)  # as start-up does, since only a small batch may split a convolution
    assert {kernel.name for key, kernel in compiled.items() if key not in large} <= {"_sum_splits"}
    assert {kernel.name for kernel in compiled.values()} >= launched_in(launcher.KERNELS)
    assert_all_fit(compiled, tmp_path / "kernel.cubin")

    known = set(compiled)
    launcher.run(rows=3)
    assert set(compiled) == known, "a batch size or a length caused a compilation"


@pytest.mark.full
@pytest.mark.parametrize("group", GROUPS)
def test_every_other_candidate_fits(compiled, tmp_path, monkeypatch, group):
    """At the first and the last shape at which the group launches each kernel."""
    calls = {}

    def note(self, grid, *args, **named):
        calls.setdefault(self, []).append((grid, dict(zip(self._names, args, strict=False)) | named))

    monkeypatch.setattr(_tuning.Tuned, "_launch", note)
    import_module(f"launches.{group}").run(rows=64)
    for kernel, made in calls.items():
        for grid, given in (made[0], made[-1]):
            for index, settings in enumerate(kernel.candidates(given)):
                if index != kernel.default(torch.device("meta")):
                    kernel.fn[grid](**given, **settings)
    assert_all_fit(compiled, tmp_path / "kernel.cubin")
