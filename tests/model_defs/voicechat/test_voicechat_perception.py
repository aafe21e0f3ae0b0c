"""VoiceChat's perception, a frame at a time, against NeMo's module on the whole recording."""

from functools import partial

import pytest
import torch
from safetensors import safe_open
from voicechat_parts import (
    PERCEPTION,
    nemo_perception,
    parity_checkpoint,
    released_config,
    released_shapes,
    small_tokenizer,
)

from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.loading.weights import Weights, safetensors_loaders
from antiphon.model_defs.voicechat.config import RELEASED_PERCEPTION, TINY_PERCEPTION, PerceptionConfig
from antiphon.model_defs.voicechat.perception import FRAME_SAMPLES, Perception
from antiphon.scheduler.errors import Unsupported

pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")  # NeMo asks for one to float32

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.inference_mode():
        yield


def audio(frames, seed=0):
    """Noise whose loudness changes, with a frame of digital silence. [frames, FRAME_SAMPLES]."""
    generator = torch.Generator().manual_seed(seed)
    loudness = torch.rand(frames, 1, generator=generator).square().index_fill(0, torch.tensor(3), 0)
    return torch.randn(frames, FRAME_SAMPLES, generator=generator) * loudness / 3


def tiny(precision=Precision.FLOAT32):
    memory = Memory(3, CPU)
    return Perception(TINY_PERCEPTION, Weights("tiny", None, CPU, precision), memory, 64), memory


def stream(perception, frames, slot=1):
    return torch.cat([perception(torch.tensor([slot]), frame[None])[0] for frame in frames])


@pytest.mark.parity
def test_streamed_rows_equal_nemos_past_the_attention_window(tmp_path):
    config, path, _ = parity_checkpoint(tmp_path, small_tokenizer())
    oracle, c = nemo_perception(config), PerceptionConfig.from_json(config)
    with safe_open(path, "pt") as file:
        oracle.load_state_dict({name: file.get_tensor(PERCEPTION + name) for name in oracle.state_dict()})
    frames = audio(2 * c.past_frames + 10)
    expected = oracle(frames.view(1, -1), torch.tensor([frames.numel()]))[0][0, : len(frames)]

    weights = Weights("the file", safetensors_loaders(path), CPU, Precision.FLOAT32) / "stt_model.perception"
    rows = stream(Perception(c, weights, Memory(1, CPU), expected.shape[1]), frames)
    print(f"perception: {(rows - expected).abs().max():.1e} on values up to {expected.abs().max():.1f}")
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=0)


def test_rows_of_different_ages_equal_each_alone_and_so_does_a_reused_slot():
    (perception, memory), starts, length = tiny(), {2: 0, 3: 1, 1: 8}, 16
    heard = {slot: audio(length - start, slot) for slot, start in starts.items()}
    together = {slot: [] for slot in starts}
    for tick in range(length):
        slots = [slot for slot, start in starts.items() if start <= tick]
        samples = torch.stack([heard[slot][tick - starts[slot]] for slot in slots] + [torch.zeros(FRAME_SAMPLES)] * 2)
        rows, _ = perception(torch.tensor([*slots, 0, 0]), samples)
        assert rows.isfinite().all()
        for slot, row in zip(slots, rows, strict=False):
            together[slot].append(row)
    for slot in starts:
        memory.follow({1: 0})
        torch.testing.assert_close(torch.stack(together[slot]), stream(perception, heard[slot]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", [Precision.BFLOAT16, Precision.INT8])
def test_lower_precisions_stay_near_float32(precision):
    exact, rough = (stream(tiny(each)[0], audio(10)) for each in (Precision.FLOAT32, precision))
    assert rough.dtype == precision.dtype
    assert 0 < (rough - exact).norm() / exact.norm() < 0.08


def test_the_full_size_perception_takes_exactly_the_released_tensors():
    assert PerceptionConfig.from_json(released_config()) == RELEASED_PERCEPTION
    meta, shapes = torch.device("meta"), released_shapes()
    loaders = {name: partial(torch.empty, shapes[name], device=meta) for name in shapes if name.startswith(PERCEPTION)}
    weights = Weights("the list", loaders, meta, Precision.BFLOAT16)
    perception = Perception(RELEASED_PERCEPTION, weights / "stt_model.perception", Memory(2, meta), 4480)
    weights.finish()
    rows, _ = perception(torch.tensor([1, 2], device=meta), torch.empty(2, FRAME_SAMPLES, device=meta))
    assert (rows.shape, rows.dtype) == ((2, 4480), torch.bfloat16)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("preprocessor", "normalize", "per_feature"),
        ("encoder", "att_context_size", [70, 1]),
        ("encoder", "att_context_size", [-1, 0]),
        ("encoder", "att_context_size", [[70, 13], [70, 0]]),
        ("encoder", "conv_norm_type", "batch_norm"),
        ("modality_adapter", "_target_", "nemo.collections.asr.modules.ConformerEncoder"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(section, key, value):
    config = released_config()
    config["model"]["stt"]["model"]["perception"][section][key] = value
    with pytest.raises(Unsupported, match=key):
        PerceptionConfig.from_json(config)
