"""Whole tiny sessions through the Triton kernels and vLLM's paged attention, against the torch path on the CPU."""

import os
import pickle
import string
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from harness import assert_same, load, run_together, sound

from antiphon.engine.runner import Runner, cuda_capture
from antiphon.kernels import backends
from antiphon.model_defs.base.sampler import token_mask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cascade(device):
    with load("cascade", device=device, sessions=2, reply_tokens=8, context_tokens=128) as runtime:
        runtime._backend.engine.scheduler.lookahead = True
        settings = {"instructions": "Be brief, and be kind.", "temperature": 0.8, "repetition_penalty": 1.2}
        thinker = runtime._backend.model.thinker  # only letters, or so short a reply of noise may have nothing to speak
        letters = [thinker.format.tokenizer.token_to_id(letter) for letter in string.ascii_letters]
        with torch.inference_mode():
            thinker._sampler.banned = ~token_mask(thinker.format.tokenizer.get_vocab_size(), letters, device)
        if device == "cuda":  # its graphs were captured without that mask
            runtime._backend.engine.runner = Runner(runtime._backend.engine.memory.device, cuda_capture())
        return run_together(runtime, [([sound(0.5)], settings), (["Hi"], settings | {"seed": 1})])


def minicpm_o(device):
    with ExitStack() as stack:
        runtime = stack.enter_context(load("minicpm-o", device=device, sessions=2, reply_tokens=5, context_tokens=144))
        runtime._backend.engine.scheduler.lookahead = True
        if DEVICE == "cpu":  # the interpreter takes minutes over a second of speech. The codec has tests of its own
            stack.enter_context(mock.patch("antiphon.model_defs.minicpm_o.reply.Utterance", Codes))
            stack.enter_context(mock.patch("antiphon.model_defs.minicpm_o.talker.UNIT_CODES", 2))
            runtime._backend.model.talker.config = replace(runtime._backend.model.talker.config, drain_codes=2)
        callers = [([sound(0.5), "Hi"], {"instructions": "Hi"}), (["Ho"], {"instructions": "Hi", "audio": False})]
        return run_together(runtime, callers)


def personaplex(device):
    with load("personaplex", device=device, sessions=2, context_tokens=64) as runtime:
        seconds = 4 if DEVICE == "cuda" else 0.08  # on a card, past the window
        return run_together(
            runtime, [([(sound(1.5 * seconds, seed), 24_000)], {"instructions": "", "seed": seed}) for seed in (0, 1)]
        )


def voicechat(device):
    with load("voicechat", device=device, sessions=2, context_tokens=64) as runtime:
        seconds = 4 if DEVICE == "cuda" else 0.16
        return run_together(
            runtime, [([sound(seconds, seed)], {"instructions": "Hi", "seed": seed}) for seed in (0, 1)]
        )


def easymagpie(device):
    with load("easymagpie", device=device, sessions=2) as runtime:
        script = ["It is cut in", "side a word."] if DEVICE == "cuda" else ["I"]
        return run_together(
            runtime, [(script, {"seed": seed, "max_seconds": 9 if DEVICE == "cuda" else 0.2}) for seed in (0, 1)]
        )


class Codes:
    def __init__(self, s, *_):
        self._s = s

    async def feed(self, codes, final):
        await self._s.speak(np.array(codes, np.float32), 25)


@pytest.fixture(
    params=[
        cascade,
        *(pytest.param(model, marks=pytest.mark.full) for model in (minicpm_o, personaplex, voicechat, easymagpie)),
    ]
)
def converse(request):
    return request.param


@pytest.fixture
def torch_path(tmp_path, converse):
    script = f"import pickle, {Path(__file__).stem} as t; pickle.dump(t.{converse.__name__}('cpu'), open('out', 'wb'))"
    paths = [Path(__file__).parent, Path(__file__).parents[2] / "support", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    return pickle.loads((tmp_path / "out").read_bytes())


def test_a_session_on_the_kernels_equals_the_torch_path(converse, torch_path):
    in_use = backends(torch.device(DEVICE), torch.float32)
    assert all("triton" in backend for name, backend in in_use.items() if name != "fp8_product")
    assert "vllm" in in_use["paged_attention"]
    results = converse(DEVICE)
    assert len(results[0].audio)
    for result, expected in zip(results, torch_path, strict=True):
        assert result.done.error is None
        assert result.text or len(result.audio)
        assert_same(result, expected, tolerance=1e-4 if DEVICE == "cpu" else 1e-3)
