"""Compiles every Triton kernel for H100 and GB200, as the public functions launch it. Needs no GPU."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from antiphon import kernels

triton = pytest.importorskip("triton")

SHARED_BYTES = 227 * 1024  # per block, on both cards


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def thinker(rows, dtype, width, hidden, heads, kv_heads, dim, normed):
    x, pages = empty(rows, width, dtype=dtype), empty(9, 16, kv_heads, dim, dtype=dtype)
    kernels.rms_norm(x, x[0], 1e-5)
    kernels.rms_norm(x, x[0], 1e-5, x)
    kernels.swiglu(empty(rows, 2 * hidden, dtype=dtype))
    qkv, cells = empty(rows, (heads + 2 * kv_heads) * dim, dtype=dtype), empty(rows, dtype=torch.int64)
    norms = (empty(dim, dtype=dtype), empty(dim, dtype=dtype), 1e-6) if normed else None
    kernels.rope_write(qkv, cells, pages, pages, (empty(rows, dim), empty(rows, dim)) if heads else None, norms)


def sampler(rows, dtype, vocab, remembered):
    ids = empty(rows, dtype=torch.int64)
    extras = {"history": empty(9, remembered, dtype=torch.int32), "banned": empty(vocab, dtype=torch.bool)}
    kernels.sample(empty(rows, vocab, dtype=dtype), ids, empty(9, 4), ids, ids, **extras if remembered else {})


def codec(rows, dtype, inputs, outputs, size, stride=1, residual=False, **options):
    if stride > 1:
        conv = kernels.pack_conv_transpose(empty(inputs, outputs, size), empty(outputs), stride)
    else:
        conv = kernels.pack_conv(empty(outputs, inputs, size), empty(outputs), 3)
    x, state = empty(rows, 8 * rows, inputs, dtype=dtype), empty(9, conv.reach, inputs, dtype=dtype)
    slots, frames = empty(rows, dtype=torch.int64), empty(rows, dtype=torch.int32)
    options |= {"live": kernels.Live(frames, frames, rows, rows), "residual": x if residual else None}
    kernels.stream_conv(x, conv.to("meta", dtype), state, slots, **options)
    if residual:
        kernels.stream_delay(x, state, slots)


def run_models(rows):
    thinker(rows, torch.bfloat16, 960, 2560, 15, 5, 64, normed=False)
    thinker(rows, torch.bfloat16, 4096, 12288, 32, 8, 128, normed=True)
    thinker(rows, torch.float32, 384, 1536, 0, 6, 64, normed=False)
    sampler(rows, torch.bfloat16, 151_748, 512)
    sampler(rows, torch.float32, 151_748, 0)
    sampler(rows, torch.float32, 49_152, 64)
    codec(rows, torch.float32, 192, 256, 7)
    codec(rows, torch.float32, 256, 128, 16, stride=8, slope=0.1)
    codec(rows, torch.float32, 128, 128, 7, slope=0.1, skip=9, residual=True)
    codec(rows, torch.float32, 64, 32, 8, stride=4, slope=0.1)
    codec(rows, torch.float32, 32, 32, 3, slope=0.1, skip=3, residual=True)
    codec(rows, torch.float32, 32, 1, 7, slope=0.01, tanh=True)
    codec(rows, torch.bfloat16, 512, 512, 11, slope=0.1, skip=15, residual=True)
    codec(rows, torch.float16, 32, 1, 7, slope=0.01, tanh=True)


def launched_in_source():
    """The names in every `name[grid](...)` of the package."""
    return {
        node.func.value.id
        for path in Path(kernels.__file__).parent.glob("*.py")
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
    results, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        results[kernel.hash] = kernel

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for name, module in list(sys.modules.items()):
        if name.startswith("antiphon.kernels.") and hasattr(module, "use_triton"):
            monkeypatch.setattr(module, "use_triton", lambda _: True)
    return results


def test_every_kernel_compiles_once_and_fits(compiled, tmp_path):
    run_models(rows=64)
    assert {kernel.name for kernel in compiled.values()} == launched_in_source()
    cubin, problems = tmp_path / "kernel.cubin", []
    for kernel in compiled.values():
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        stack = int(re.search(r"STACK:(\d+)", usage)[1])
        if stack or kernel.metadata.shared > SHARED_BYTES:
            problems.append(f"{kernel.name} {kernel.src.constants}: stack {stack}, shared {kernel.metadata.shared}")
    assert not problems, "\n".join(problems)

    known = set(compiled)
    run_models(rows=1)
    run_models(rows=3)
    assert set(compiled) == known, "a batch size or a length caused a compilation"
