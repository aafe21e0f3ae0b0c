"""The start-up check raises no false alarm on the real kernels, whichever settings the tuning picks."""

from itertools import count

import pytest
import torch
from harness import load

from antiphon.engine.runner import Runner
from antiphon.engine.startup import check_kernels, prepare
from antiphon.kernels import conv
from antiphon.kernels.support import tuning
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.loading.weights import Weights

pytestmark = pytest.mark.full


@pytest.mark.parametrize("model", ["easymagpie", "voicechat"])
def test_every_kernel_equals_its_reference_after_tuning(model, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if torch.cuda.is_available():
        load(model, device="cuda", sessions=2, context_tokens=128).close()
        return
    monkeypatch.setitem(conv._convolve.columns, "BLOCK_STEPS", (2048, 1024))  # the interpreter's time goes by tiles
    ticks = count(1)

    def each_is_faster(work):
        return 1e30 * 0.9 ** next(ticks)

    with load(model, sessions=1, context_tokens=128) as runtime, torch.inference_mode():
        memory = runtime._backend.engine.memory
        runner = Runner(memory.device, None)
        monkeypatch.setattr(runner, "warm_up", lambda *_: None)
        prepare(runner, runtime._backend.model.stages, memory, tuning.tuning("interpreter", each_is_faster))
    assert (tmp_path / "antiphon" / "tuning.json").exists()


@pytest.mark.parametrize(
    ("model", "precision", "kv_cache"),
    [("personaplex", "fp8", "int4"), ("voicechat", "fp8", "int8"), ("easymagpie", "bfloat16", "fp8")],
)
def test_every_kernel_equals_its_reference_in_a_cards_precisions(model, precision, kv_cache, monkeypatch):
    monkeypatch.setattr(Weights, "least_fp8", 0)
    if torch.cuda.is_available():
        load(model, precision=precision, device="cuda", kv_cache=kv_cache, sessions=2, context_tokens=128).close()
        return
    monkeypatch.setattr("antiphon.engine.devices.choose_precision", lambda *_: Precision(precision))
    with load(model, kv_cache=kv_cache, sessions=1, context_tokens=128) as runtime, torch.inference_mode():
        assert not check_kernels(runtime._backend.model.stages, runtime._backend.engine.memory)
