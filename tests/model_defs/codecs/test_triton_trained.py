"""Real speech on trained weights, through the engine and the half-precision Triton kernels. Run with -s for the dB.

On a card everything is as it is served. Under the interpreter the tiles are larger, as its time goes by their number.
"""

import pkgutil
from collections import defaultdict
from importlib import import_module

import pytest
import torch
from harness import load, run
from real import recording

from antiphon import kernels
from antiphon.kernels import codebook, conv, stream_history
from antiphon.kernels.support.tuning import Tuned
from antiphon.model_defs.base.model import Precision
from antiphon.profiling.benchmarks.codec_precision import decibels

pytestmark = pytest.mark.full

CUDA = torch.cuda.is_available()
HALF, SINGLE = torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _a_cards_precision_under_the_interpreter(monkeypatch):
    if CUDA:
        return
    monkeypatch.setattr("antiphon.engine.devices.choose_precision", lambda name, _: Precision(name or "bfloat16"))
    monkeypatch.setattr(conv, "_block_in", lambda x: conv._block(x.shape[2], 256))
    monkeypatch.setitem(conv._convolve.columns, "BLOCK_STEPS", lambda s: (conv._block(s["total"], 2048),) * 2)
    monkeypatch.setitem(conv._convolve.columns, "BLOCK_OUT", lambda s: (conv._block(s["OUTPUTS"], 512),) * 2)
    monkeypatch.setitem(conv._sum_splits.columns, "BLOCK", (16_384,))
    monkeypatch.setitem(stream_history._advance.columns, "BLOCK", (256,))
    monkeypatch.setattr(codebook, "_BLOCK_CODES", 512)
    monkeypatch.setitem(codebook._score_codes.columns, "BLOCK_DIM", (256, 256))


def compare(model, *script):
    """Returns the operands' dtypes in each kernel's launches, once the audio has proved close to torch's float32."""
    operands, launch = defaultdict(set), Tuned._launch

    def note(kernel, grid, *args, **named):
        given = dict(zip(kernel._names, args, strict=False)) | named
        operands[kernel.fn.fn.__name__].add(given.get("weight_ptr", given[kernel._names[0]]).dtype)
        launch(kernel, grid, *args, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tuned, "_launch", note)
        with load(model, None, None, "cuda" if CUDA else "cpu", sessions=1) as runtime:
            patch.delattr(conv, "stream_conv_reference")  # so that no convolution can run in torch
            rounded = run(runtime, *script).audio
    with pytest.MonkeyPatch.context() as patch:
        for found in pkgutil.iter_modules(kernels.__path__):
            if hasattr(module := import_module(f"antiphon.kernels.{found.name}"), "use_triton"):
                patch.setattr(module, "use_triton", lambda _: False)
        with load(model, None, sessions=1) as runtime:
            exact = run(runtime, *script).audio
    figure = decibels(exact, rounded)
    print(f"{model}: {len(exact)} samples of std {exact.std():.3f}, {figure:.1f} dB")
    assert exact.std() > 0.02
    assert 50 < figure < 85, "float32 products would give over 100 dB"
    return operands


def test_a_recording_through_mimi(shared):
    frames = 25 if CUDA else 6  # the interpreter takes half a minute over each
    words = recording(shared / "speech/jfk.flac")[4_800:][: frames * 1280]  # from its first word, at 16 kHz
    operands = compare("mimi", words)
    assert operands["_convolve"] == operands["_attend_ring"] == {SINGLE, HALF}  # the encoder's, and the decoder's
    assert operands["_score_codes"] == {SINGLE}
    assert "_sum_splits" in operands


def test_a_sentence_through_piper():
    assert compare("piper", "The tide had turned by noon.")["_convolve"] == {HALF}
