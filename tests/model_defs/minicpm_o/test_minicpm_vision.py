"""MiniCPM-o's camera: its parts against their oracles, and pictures in whole sessions."""

import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
from harness import COMMIT, assert_same, held, load, picture, read, resources, run, send, silence, sound, watching
from minicpm_files import resampler_of, small_config, thinker_of, tower_of, write_checkpoint
from minicpm_script import Script
from transformers import image_transforms, image_utils
from transformers.image_processing_utils import BaseImageProcessor

import antiphon
from antiphon.engine.batches import collate
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.minicpm_o.config import RELEASED, VisionConfig
from antiphon.model_defs.minicpm_o.vision import Vision, _most_patches, _places
from antiphon.pictures import read_picture
from antiphon.profiling.peers.references import reference
from antiphon.profiling.peers.vllm_omni_peer import PACKAGE, lifted
from antiphon.scheduler.inputs import PictureFormat

FORMAT = PictureFormat(RELEASED.vision.side, RELEASED.vision.patch)
# Float32 decides some positions along a side of 25 or 50 patches. The last has more than the table's 70.
CAMERAS = [(640, 480), (1280, 720), (33, 33), (480, 854), (574, 350), (280, 700), (800, 100)]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def their_pixels(pixels):
    """vllm-omni's resized and normalised picture, [3, height, width]."""
    known = {"BaseImageProcessor": BaseImageProcessor, "np": np, "math": math, "Image": PIL.Image, "PIL": PIL}
    processor = lifted("minicpmo_4_5_omni_llm", "MiniCPMVImageProcessor", **known).MiniCPMVImageProcessor()
    resized, slices, _ = processor.slice_image(PIL.Image.fromarray(pixels), max_slice_nums=1)
    assert not slices
    scaled = image_utils.to_numpy_array(resized).astype(np.float32) / 255
    return torch.from_numpy(image_transforms.normalize(scaled, processor.mean, processor.std)).permute(2, 0, 1)


def their_embeddings(tower, resampler, pixels):
    x = their_pixels(pixels)[None]
    patches = tower(x).last_hidden_state
    return patches[0], resampler(patches, torch.tensor([[x.shape[2] // 14, x.shape[3] // 14]]))[0]


def test_resizing_equals_vllm_omnis_and_always_fits_the_padded_size():
    rng, (most, longest) = np.random.default_rng(0), _most_patches(FORMAT)
    for width, height in [*CAMERAS, *rng.integers(150, 1200, (20, 2)).tolist()]:
        pixels = picture(width, height)
        ours = torch.from_numpy(read_picture(pixels, FORMAT)).permute(2, 0, 1) / 127.5 - 1
        torch.testing.assert_close(ours, their_pixels(pixels), rtol=0, atol=1e-6)
    for wanted in (FORMAT, PictureFormat(24, 4)):
        most, longest = _most_patches(wanted)
        grids = np.array([wanted.size(width, 4000) for width in range(500, 32_001)]) // wanted.patch
        assert most - 32 < grids.prod(1).max() <= most
        assert grids.max() <= longest


@pytest.mark.parametrize(
    ("width", "tower"),
    [
        (256, {}),
        pytest.param(
            4096, {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}, marks=pytest.mark.full
        ),
    ],
    ids=["small", "real widths"],
)
def test_a_batch_of_mixed_shapes_matches_transformers_tower_and_vllm_omnis_resampler(width, tower):
    config = small_config() | {"hidden_size": width}
    config["vision_config"] |= tower
    torch.manual_seed(0)
    theirs = torch.nn.ModuleDict({"vpm": tower_of(config), "resampler": resampler_of(config)}).eval()
    for name, tensor in theirs.state_dict().items():
        scale = 0.2 if tensor.dim() == 1 else 1 if "position" in name else tensor[0].numel() ** -0.5
        tensor.normal_(std=scale).add_(tensor.dim() == 1 and name.endswith("weight"))
    cpu, loaders = torch.device("cpu"), {name: tensor.clone for name, tensor in theirs.state_dict().items()}
    weights = Weights("theirs", loaders, cpu, Precision.FLOAT32)
    setup = Setup(None, Precision.FLOAT32, antiphon.Limits(), Memory(len(CAMERAS), cpu))
    vision = Vision(VisionConfig.from_json(config), width, weights, setup)
    weights.finish()
    pictures, slots = [picture(*camera) for camera in CAMERAS], list(range(1, len(CAMERAS) + 1))
    calls = [vision.inputs(read_picture(pixels, FORMAT), 2) for pixels in pictures]
    with mock.patch.object(vision, "resampler", wraps=vision.resampler) as resampler:
        vision.forward(*map(torch.from_numpy, collate(vision, slots, calls)))
    for slot, pixels, ours in zip(slots, pictures, resampler.call_args.args[0], strict=True):
        patches, embeddings = their_embeddings(*theirs.values(), pixels)
        errors = (ours[: len(patches)] - patches).abs().max(), (vision.seen[slot, 2] - embeddings).abs().max()
        print("tower {:.1e}, with the resampler {:.1e}".format(*errors))
        torch.testing.assert_close(ours[: len(patches)], patches, rtol=0, atol=1e-4)
        torch.testing.assert_close(vision.seen[slot, 2], embeddings, rtol=0, atol=1e-4)


def test_positions_are_openbmbs_for_every_side():
    """OpenBMB's code is vllm-omni's with tensors for sizes. With whole numbers, that differs for a few sides."""
    theirs = lifted("minicpmo_4_5_omni_llm", "SiglipVisionEmbeddings").SiglipVisionEmbeddings._create_grid_position_ids
    for side in range(1, 92):
        expected = theirs(
            SimpleNamespace(num_patches_per_side=70), *torch.tensor([side, 92 - side]), torch.arange(1 / 70, 1, 1 / 70)
        )
        assert _places(side, 92 - side, 70, len(expected))[:, 0].tolist() == expected.tolist()


def loaded(module, checkpoint, prefix):
    module.load_state_dict(
        {n[len(prefix) :]: get() for n, get in checkpoint_loaders(checkpoint).items() if n.startswith(prefix)}
    )
    return module.eval()


def test_units_with_pictures_equal_vllm_omnis_own_through_transformers(tmp_path):
    """vllm-omni's code lays out each unit, from the oracles' embeddings of the pictures and our ear's of the audio."""
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path)))
    config, shown = checkpoint.json("config.json"), [[picture()], [], [picture(90, 30, 1), picture(seed=2)]]
    heard, logits = [], []
    with load("minicpm-o", checkpoint.source, sessions=1) as runtime:
        model, choose = runtime._backend.model, runtime._backend.model.thinker._choose
        vocabulary = model.thinker.vocabulary

        def note(slots, hidden, cues):
            heard.append(model.ear.heard[slots[0]].clone())
            logits.append(model.thinker.head(hidden)[0])
            return choose(slots, hidden, cues)

        with mock.patch.object(model.thinker, "_choose", note):
            run(runtime, *(piece for unit in shown for piece in (*unit, sound(1))), audio=False, listen_first=9)
    thinker = loaded(thinker_of(config), checkpoint, "llm.")
    parts = loaded(tower_of(config), checkpoint, "vpm."), loaded(resampler_of(config), checkpoint, "resampler.")

    def embed(*tokens):
        return thinker.model.embed_tokens(torch.tensor(tokens))

    names = "MiniCPMO45Stage0DuplexRuntime", "_MiniCPMO45Stage0SessionState"
    stage0 = reference(f"{PACKAGE}.duplex.stage0")
    theirs, state = object.__new__(getattr(stage0, names[0])), getattr(stage0, names[1])("a call")
    ids = dict(zip(("image_start_token_id", "image_end_token_id"), vocabulary.picture_marks(), strict=True))
    vars(theirs).update(
        ids | {"unit_token_id": vocabulary.unit, "unit_end_token_id": vocabulary.unit_end},
        _embed_token=embed,
        _stage_vision_embeddings=lambda frames: [[their_embeddings(*parts, frame)[1]] for frame in frames],
        _stage_audio_embeddings=lambda _, state: heard[state.audio_chunk_idx],
        _process_streaming_audio=lambda *_, **__: SimpleNamespace(),
        _streaming_chunk_size=lambda _: 16_000,
        _consumed_audio_samples=lambda *_, **__: 16_000,
        _special_token_ids=dict,
        _vision_embedding_placeholder_token_id=int,
        _audio_embedding_placeholder_token_id=int,
        _configure_streaming_processor=mock.Mock(),
        _require_special_token_ids=mock.Mock(),
        _pad_first_audio_chunk_if_needed=mock.Mock(),
    )
    opening, closing = vocabulary.system("Streaming Omni Conversation.", voiced=False)
    rows, lengths = embed(*opening, *closing), []
    for frames, ours in zip(shown, logits, strict=False):
        unit = theirs._stage_prefill_embeddings_only(state, sound(1), video_frames=frames)["inputs_embeds"]
        rows, state.pending_terminator_token = torch.cat([rows, unit]), vocabulary.controls.listen
        lengths.append(len(unit))
        torch.testing.assert_close(ours, thinker(inputs_embeds=rows[None]).logits[0, -1], rtol=0, atol=1e-4)
    assert lengths == [77, 13, 145]


@pytest.fixture(scope="module")
def runtime():
    with load("minicpm-o", sessions=2, reply_tokens=10**6, context_tokens=400, input_pictures=8) as runtime:
        yield runtime


@pytest.fixture
def script(runtime):
    before, script = resources(runtime), Script(runtime)
    with mock.patch.object(script.thinker, "_choose", script.choose):
        yield script
    assert resources(runtime) == before


def pictures_by_unit(waves):
    order = "".join({"vision": "p", "thinker.unit": " "}.get(stage.name, "") for stage, _ in waves)
    return [len(unit) for unit in order.split(" ")[:-1]]


@pytest.mark.parametrize("rate", [16_000, 48_000, 44_100])
@pytest.mark.parametrize("pieces", [1, 7])
def test_a_picture_joins_the_unit_of_the_audio_that_follows_it(runtime, script, rate, pieces):
    second = [(piece, rate) for piece in np.array_split(np.zeros(rate, np.float32), pieces)]
    with watching(runtime) as waves:
        run(runtime, picture(), *second, *second, picture(), *second, *[picture()] * 6, *second, audio=False)
    assert pictures_by_unit(waves)[:5] == [1, 0, 1, 4, 0]


@pytest.mark.parametrize("live", [False, True])
def test_a_picture_alone_may_be_answered_and_one_with_text_is_seen_before_the_answer(runtime, script, live):
    for script_of_caller in ([picture()], [picture(), "What is this?"]):
        script.answer("A cat.")
        with watching(runtime) as waves:
            assert run(runtime, *script_of_caller, audio=False, live=live).text == "A cat."
        assert pictures_by_unit(waves) == [1]


def test_a_call_with_a_camera_outlasts_its_window(runtime, script):
    with watching(runtime) as waves, runtime.open(seed=0) as session:
        for _ in range(12):
            send(session, [piece for second in range(5) for piece in (picture(seed=second), silence(1))])
            send(session, ["And now?", COMMIT])
            assert read(session, antiphon.ResponseEnd).text
    names = [stage.name for stage, _ in waves]
    assert (names.count("vision"), names.count("thinker.slide") > 10) == (60, True)


def test_what_is_shown_changes_the_answer_and_a_refused_picture_changes_nothing():
    with load("minicpm-o") as runtime:
        plain = run(runtime, picture(), sound(1), "Why?")
        assert run(runtime, picture(seed=1), sound(1), "Why?").audio.tobytes() != plain.audio.tobytes()
        with runtime.open(seed=0) as session:
            send(session, [picture(), sound(1)[:5000]])
            with pytest.raises(antiphon.InvalidInput, match="damaged"):
                session.show(b"\xff\xd8\xff\xe0 and no more")
            send(session, [sound(1)[5000:], "Why?", None])
            assert_same(read(session), plain, tolerance=0)


def test_queued_pictures_are_bounded(runtime, script):
    with runtime.open(audio=False) as session, held(runtime) as reached:
        session.send(silence(3))
        reached.wait()
        send(session, [picture()] * 8)
        with pytest.raises(antiphon.QueueFull, match="input_pictures"):
            session.show(picture())


def test_max_seconds_reserves_room_for_the_expected_pictures(runtime):
    backend = runtime._backend
    plain, camera = (backend.plan(backend.settings(max_seconds=2, pictures_per_second=n, audio=False)) for n in (0, 1))
    pool = backend.model.thinker.kv.pool
    assert camera.pages[pool] - plain.pages[pool] == 1  # two pictures of 8 tokens
