"""Notes the Triton kernels that a full-size model launches on a card, and compiles them for it. Needs no GPU.

The model runs on meta tensors. Triton's own binder says which launches share a compilation.
"""

import pkgutil
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from antiphon import kernels
from antiphon.engine.batches import warm_up_batches
from antiphon.engine.runner import _Step, arguments
from antiphon.kernels.support import tuning
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Clip, Precision, Setup
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES
from antiphon.model_defs.piper import catalog
from antiphon.model_defs.registry import find_model
from antiphon.scheduler.limits import Limits

META = torch.device("meta")
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}  # per block
PAGED_ATTENTION = {"kernel_unified_attention", "_attn_packed"}  # vLLM's
HIGH_VOICE = {
    "vocoder_width": 512,
    "upsamples": ((16, 8), (16, 8), (4, 2), (4, 2)),
    "branches": tuple((size, (1, 3, 5)) for size in (3, 7, 11)),
    "paired": True,
}


@dataclass
class Launch:
    """The first of those that share a compilation."""

    name: str
    when: str
    compile: Callable  # takes other launch settings

    def faults(self, **settings):
        kernel = self.compile(**settings)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        stack, shared = int(re.search(r"STACK:(\d+)", usage)[1]), kernel.metadata.shared
        attends = self.name in PAGED_ATTENTION
        found = {
            f"spills {stack} bytes": stack,
            f"needs {shared} bytes of shared memory": shared > 1024 * SHARED_KIB[kernel.metadata.target.arch],
            "loads a byte at a time": attends and re.search(r"ld\.global\S*\.[bsu]8\s", kernel.asm["ptx"]),
            "triples its products of int4": self.name == "_attn_packed" and "tf32x3" in kernel.asm["ttir"],
        }
        names = kernel.src.fn.arg_names
        constants = {names[place[0]]: value for place, value in kernel.src.constants.items() if value}
        about = f"{self.name} in {self.when}, with {kernel.metadata.num_warps} warps and {constants},"
        return [f"{about} {fault}" for fault, present in found.items() if present]


class Card:
    """Within `with_card`, a launch adds itself to `launches` and runs nothing."""

    def __init__(self, architecture):
        self.target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
        self.launches = {}
        self.tunable = {}  # for each of our kernels: the launch and the candidates, at each of its shapes
        self.when = "loading"
        self.latest = None

    def load(self, model, precision, kv_cache, sessions):
        """`model` is a name in the registry, or "piper high", as random weights alone make a medium voice."""
        self.memory = Memory(sessions, META, pages=4096, kv_cache=kv_cache)
        setup = Setup("random", Precision(precision), Limits(sessions=sessions), self.memory)
        with pytest.MonkeyPatch.context() as patch:
            if model == "piper high":
                patch.setattr(catalog, "VoiceConfig", partial(catalog.VoiceConfig, **HIGH_VOICE))
            self.model = find_model(model.removesuffix(" high"))(setup)
        self.memory.allocate_pages()

    def step(self, stage, inputs):
        self.when = f"{stage.name} for {len(inputs)} rows of {list(np.shape(inputs[0][0])) if inputs[0] else []}"
        columns, lengths = arguments(stage, [0] * len(inputs), inputs, stage.graphed)
        _Step(stage, columns, META, lengths).forward()

    def warm_up(self, stages, batches=slice(None)):
        for stage in stages:
            for example in stage.examples():
                for inputs in warm_up_batches(stage, example, self.memory.sessions)[batches]:
                    self.step(stage, inputs)

    def serve(self, stages):
        """Shapes that only callers bring: odd batches, other lengths, and voices to imitate."""
        for stage in stages:
            example, most = stage.examples()[0], min(stage.max_batch, self.memory.sessions)
            lengthens = example and isinstance(example[0], np.ndarray) and (stage.packed or not stage.graphed)
            for rows, length in ((1, 1), (1, 48), (min(3, most), 7), (min(most, 32), 16)):
                first = [np.resize(example[0], (length, *example[0].shape[1:]))] if lengthens else example[:1]
                self.step(stage, [(*first, *example[1:])] * rows)
        for frames in (37, 80):
            self.when = f"a voice of {frames} frames"
            samples = np.random.default_rng(0).uniform(-0.1, 0.1, frames * FRAME_SAMPLES).astype(np.float32)
            if self.model.clones and hasattr(self.model, "mimi"):  # its own path reads the codes on the host
                self.model.mimi.encode_clip(torch.from_numpy(samples))
            elif self.model.clones:
                self.model.voices.get(Clip(samples, 24_000), aloud=True)


@contextmanager
def with_card(architecture):
    if kernels.backends("cpu", torch.float32)["sample"] != "torch":
        pytest.skip("the interpreter compiles nothing")
    card, run, launch_tuned = Card(architecture), triton.JITFunction.run, tuning.Tuned._launch

    def compile_as_launched(kernel, args, named, products, **settings):
        with triton.knobs.language.scope():
            triton.knobs.language.fp32_default = products
            return run(kernel, *args, grid=None, warmup=True, **named | settings)

    def note(kernel, *args, grid, warmup, **named):
        given, specialisation, options = kernel.device_caches[card.target][-1](*args, **named)
        programs = grid(given) if callable(grid) else grid
        assert min(programs) > 0, f"{kernel.__name__} has an empty grid"
        assert max(programs[1:], default=1) < 2**16, f"{kernel.__name__} has a grid of {programs}"
        assert not any(getattr(value, "is_cpu", False) for value in given.values()), f"{kernel.__name__} reads the host"
        compile = partial(compile_as_launched, kernel, args, named, triton.knobs.language.fp32_default)
        key = kernel.__name__, str(specialisation), str(options)
        card.latest = card.launches.setdefault(key, Launch(kernel.__name__, card.when, compile))

    def note_candidates(tuned, grid, *args, **named):
        launch_tuned(tuned, grid, *args, **named)
        given = dict(zip(tuned._names, args, strict=False)) | named
        card.tunable.setdefault(card.latest.name, []).append((card.latest, tuned.candidates(given)))

    driver = SimpleNamespace(
        get_current_device=lambda: card.target, get_current_stream=lambda _: 0, get_current_target=lambda: card.target
    )
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setenv("TRITON_F32_DEFAULT", "tf32x3")  # as `set_cuda_arithmetic` does
        patch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
        patch.setattr(triton.JITFunction, "run", note)
        patch.setattr(tuning.Tuned, "_launch", note_candidates)
        patch.setattr(tuning, "architecture", lambda _: architecture)
        for found in pkgutil.iter_modules(kernels.__path__):
            if hasattr(module := import_module(f"antiphon.kernels.{found.name}"), "use_triton"):
                patch.setattr(module, "use_triton", lambda _: True)
        yield card
