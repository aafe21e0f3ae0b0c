"""VoiceChat's talker against NeMo's, which is given our noise."""

import copy
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from omegaconf import DictConfig
from safetensors import safe_open
from voicechat_parts import (
    NEMO,
    TALKER,
    nemo_talker,
    parity_checkpoint,
    released_config,
    released_shapes,
    small_tokenizer,
)

import antiphon
from antiphon.kernels import normal, uniform
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.base.sampler import stream_keys
from antiphon.model_defs.loading.weights import Weights, safetensors_loaders
from antiphon.model_defs.voicechat import mixture
from antiphon.model_defs.voicechat.config import EOS, PAD, RELEASED_TALKER, TINY_TALKER, TalkerConfig
from antiphon.model_defs.voicechat.talker import PROMPT_ROWS, UNUSED, Talker
from antiphon.profiling.peers.references import reference
from antiphon.scheduler.errors import Unsupported

pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")  # NeMo asks for one to float32

CPU = torch.device("cpu")
FRAMES = 24
# Ids from 279. The fourth has characters outside the alphabet, and the last has no others.
WORDS = ["Ġhello", "ing", "Ġincomprehensibilities", "a日b", "日本"]
SCRIPT = [PAD, PAD, 1, 279, 280, 281, 40, PAD, EOS, PAD, 1, 282, 279, EOS, EOS, *[PAD, 100, 280] * 3]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.inference_mode():
        yield


def build(c, weights, tokenizer, sessions=1, fp8=False):
    """Every slot has pages of its own, and its number as its seed."""
    memory = Memory(sessions, weights.device, kv_cache="fp8" if fp8 else None)
    setup = Setup(None, weights.precision, antiphon.Limits(), memory)
    talker = Talker(c, weights / "tts_model", tokenizer, setup, FRAMES)
    memory.allocate_pages()
    talker.kv.table[1:] = torch.arange(1, talker.kv.table[1:].numel() + 1).view(sessions, -1)
    memory.seeds.copy_(torch.arange(sessions + 1))
    return talker, memory


def tiny(precision=Precision.FLOAT32, **settings):
    return build(TINY_TALKER, Weights("tiny", None, CPU, precision), small_tokenizer(), **settings)


def speak(talker, tokens, slot=1):
    slots = torch.tensor([slot])
    return torch.cat([talker(slots, torch.tensor([token]), torch.tensor([at])) for at, token in enumerate(tokens)])


def spy(owner, name):
    """Keeps the arguments and the result of each call of an attribute."""
    calls, function = [], getattr(owner, name)
    setattr(owner, name, lambda *args: calls.append((args, function(*args))) or calls[-1][1])
    return calls


def assert_close(name, ours, expected):
    print(f"{name}: {(ours - expected).abs().max():.1e} on values up to {expected.abs().max():.1f}")
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    config, path, tokenizer = parity_checkpoint(tmp_path_factory.mktemp("voicechat"), small_tokenizer(WORDS))
    oracle = nemo_talker(config, tokenizer)
    with safe_open(path, "pt") as file:
        # NeMo's own method would forgive a mismatch.
        torch.nn.Module.load_state_dict(oracle, {name: file.get_tensor(TALKER + name) for name in oracle.state_dict()})
        voice, silence = (
            file.get_tensor(f"tts_model.{n}") for n in ("audio_prompt_latents.Aria", "codec_silence_tokens")
        )
    weights = Weights("the file", safetensors_loaders(path), CPU, Precision.FLOAT32)
    return SimpleNamespace(
        config=config, weights=weights, tokenizer=tokenizer, oracle=oracle, voice=voice, silence=silence
    )


def nemo_session(checkpoint, config):
    """NeMo's wrapper, which makes the prompt and has the EOS rule, around a codec that always hears silence."""
    wrapper, speech = reference(f"{NEMO}.duplex_ear_tts").DuplexEARTTS, config["model"]["speech_generation"]
    session = wrapper.__new__(wrapper)
    torch.nn.Module.__init__(session)
    session.cfg, session.data_cfg = DictConfig(speech["model"]), DictConfig(speech["data"])
    session.tts_model, session._codebook_size = checkpoint.oracle, checkpoint.oracle.config.codebook_size
    session.tokenizer = SimpleNamespace(eos=2, eos_id=2, pad=12)
    session.target_sample_rate, session.target_samples_per_frame = 22050, 1764
    session.audio_prompt_latents, session.codec_silence_tokens = {"Aria": checkpoint.voice}, checkpoint.silence
    session.audio_codec_run_dtype = torch.float32
    session.audio_codec = SimpleNamespace(
        encode=lambda _, lengths: (checkpoint.silence.repeat(1, int(lengths) // 1764, 1), None)
    )
    return session


def lend_noise(monkeypatch, memory, passes=5):
    """Has NeMo draw what slot 1 draws, pass after pass."""
    components, latents = (stream_keys(memory, torch.tensor([1]), f"talker {n}") for n in ("component", "latent"))
    first, second = count(), count()

    def rand_like(like):
        return uniform(components, torch.tensor([next(first)]), torch.arange(like.numel())).view_as(like)

    def randn_like(like):
        frame, index = divmod(next(second), passes)
        return normal(latents, torch.tensor([frame]), torch.arange(like.numel()) + index * like.numel()).view_as(like)

    monkeypatch.setattr(torch, "rand_like", rand_like)
    monkeypatch.setattr(torch, "randn_like", randn_like)


@pytest.mark.parity
def test_token_embeddings_equal_nemos(checkpoint):
    talker, _ = build(TalkerConfig.from_json(checkpoint.config), checkpoint.weights, checkpoint.tokenizer)
    size = checkpoint.tokenizer.get_vocab_size()
    tokens = torch.cat([torch.arange(23), torch.arange(23, size, size // 100), torch.arange(size - 5, size)])
    assert_close("text encoder", talker._subwords(tokens), checkpoint.oracle.embed_subword(tokens[None])[0])


@pytest.mark.parity
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"inference_noise_scale": 0.8, "inference_top_p_or_k": 0.6, "inference_guidance_scale": 1.5},
        {"inference_guidance_enabled": False, "inference_force_speech_silence_on_eos": False},
    ],
    ids=["released", "noisy", "unguided"],
)
def test_a_session_equals_nemos(checkpoint, settings, monkeypatch):
    """On the small checkpoint, it runs past the window of the local layers."""
    config = copy.deepcopy(checkpoint.config)
    config["model"]["speech_generation"]["model"] |= settings
    talker, memory = build(TalkerConfig.from_json(config), checkpoint.weights, checkpoint.tokenizer)
    steps, searched, search = spy(talker, "_backbone"), [], mixture.nearest_codes
    monkeypatch.setattr(mixture, "nearest_codes", lambda x, books: searched.append(x) or search(x, books))
    talker.prompt.forward(torch.tensor([1]))
    codes = speak(talker, SCRIPT)

    session, module = nemo_session(checkpoint, config), reference(f"{NEMO}.ear_tts_model")
    guided, inputs, outputs, latents = session.cfg.inference_guidance_enabled, [], [], []
    encode = module.depthsum_encoding_step
    monkeypatch.setattr(module, "depthsum_encoding_step", lambda *args: latents.append(args[1][0]) or encode(*args))
    lend_noise(monkeypatch, memory)

    def watch(_module, _args, given, result):
        inputs.append(given["inputs_embeds"].transpose(0, 1))
        outputs.append(result.last_hidden_state.transpose(0, 1))

    with checkpoint.oracle.backbone.register_forward_hook(watch, with_kwargs=True):
        prompt = session.set_init_inputs(speaker_name="Aria")
        cache = checkpoint.oracle(**prompt, use_cache=True, guidance_enabled=guided).past_key_values
        spoken, sampling = [prompt["code"][:, -1:]], session._get_generation_config(guided)
        for token in torch.tensor(SCRIPT).view(-1, 1, 1):
            step = session.infer_codes_one_step(token, None, token >= 0, spoken[-1], cache, guided, sampling)
            spoken.append(step[0])

    assert_close("prompt", talker.prompt._rows, inputs[0])
    assert_close("fusion", torch.cat([args[0] for args, _ in steps]), torch.cat(inputs[1:]))
    hidden = torch.cat([result for _, result in steps])
    assert_close("backbone", hidden, torch.cat(outputs[1:]))
    whole = checkpoint.oracle.backbone(inputs_embeds=torch.cat(inputs).transpose(0, 1)).last_hidden_state
    assert_close("backbone, whole", hidden, whole.transpose(0, 1)[PROMPT_ROWS:])
    assert_close("latents", torch.cat(searched), torch.cat(latents))
    assert torch.equal(codes, torch.cat(spoken[1:], 1)[0])
    assert len(codes.unique(dim=0)) > FRAMES // 2


@pytest.mark.parametrize("codebooks", [1, 8, 31, 72])
@pytest.mark.parametrize("exponent", [1.0, 3.0])
def test_the_schedule_equals_nemos(codebooks, exponent):
    oracle = SimpleNamespace(config=SimpleNamespace(num_quantizers=codebooks))
    sizes = reference(f"{NEMO}.ear_tts_model").RVQEARTTSModel._unmask_schedule(oracle, 8, exponent)
    assert [end - first for first, end in mixture.schedule(codebooks, exponent)] == [size for size in sizes if size]


def test_rows_of_different_ages_equal_each_alone():
    (talker, memory), starts, length = tiny(sessions=3), {2: 0, 3: 1, 1: 6}, 14
    tokens = {slot: [(token * slot) % 279 for token in SCRIPT[: length - start]] for slot, start in starts.items()}
    together = {slot: [] for slot in starts}
    talker.prompt.forward(torch.tensor([1, 2, 3]))
    for tick in range(length):
        rows = [(slot, tokens[slot][tick - start], tick - start) for slot, start in starts.items() if start <= tick]
        codes = talker(*torch.tensor([*rows, (0, 0, 0), (0, 0, 0)]).T)
        assert 0 <= codes.min() <= codes.max() < TINY_TALKER.codebook_size
        for (slot, *_), row in zip(rows, codes, strict=False):
            together[slot].append(row)
    assert talker.kv.pages.isfinite().all()
    for slot in starts:
        memory.follow({1: slot})
        assert torch.equal(torch.stack(together[slot]), speak(talker, tokens[slot]))
    memory.follow({1: 99})
    assert not torch.equal(torch.stack(together[1]), speak(talker, tokens[1]))


def test_the_prompt_is_in_its_pages_alone():
    talker, memory = tiny(sessions=2)
    before = [state.values.clone() for state in memory.states]
    talker.prompt.forward(torch.tensor([1]))
    assert all(torch.equal(state.values, old) for state, old in zip(memory.states, before, strict=True))
    memory.seeds[2], script = memory.seeds[1], SCRIPT[:3]
    expected = speak(talker, script)
    assert not torch.equal(speak(talker, script, slot=2), expected)
    talker.kv.table[2] = talker.kv.table[1]
    assert torch.equal(speak(talker, script, slot=2), expected)


@pytest.mark.parametrize(
    ("precision", "fp8"), [(Precision.BFLOAT16, False), (Precision.BFLOAT16, True), ("int8", False)]
)
def test_lower_precisions_stay_near_float32_and_leave_the_mixture_head_exact(precision, fp8):
    exact, rough = tiny()[0], tiny(Precision(precision), fp8=fp8)[0]
    states, one = [], torch.tensor([1])
    for talker in (exact, rough):
        steps = spy(talker, "_backbone")
        talker.prompt.forward(one)
        speak(talker, [100])
        states.append(steps[0][1].float())
    assert 0 < (states[1] - states[0]).norm() / states[0].norm() < 0.1
    hidden, slots = torch.randn(16, *states[0].shape[1:]), one.repeat(16)
    assert torch.equal(*(talker._mixture(hidden, slots, torch.arange(16)) for talker in (exact, rough)))


def test_the_full_size_talker_takes_exactly_the_released_tensors():
    assert TalkerConfig.from_json(released_config()) == RELEASED_TALKER
    meta, shapes = torch.device("meta"), released_shapes()
    names = [name for name in shapes if name.startswith("tts_model.") and ".audio_codec." not in name]
    loaders = {name: partial(torch.empty, shapes[name], device=meta) for name in names}
    weights = Weights("the list", loaders, meta, Precision.BFLOAT16)
    talker, _ = build(RELEASED_TALKER, weights, small_tokenizer(), sessions=2)
    weights.finish(*UNUSED)
    assert len(weights._unused) == 4
    slots = torch.tensor([1, 2], device=meta)
    talker.prompt.forward(slots)
    codes = talker(slots, slots, slots)
    assert (codes.shape, codes.dtype) == ((2, 31), torch.int64)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("inference_top_p_or_k", 50),
        ("eos_token", "<SPECIAL_12>"),
        ("tts_config.context_hidden_size", 4480),
        ("tts_config.backbone_config.num_key_value_heads", 4),
        ("tts_config.mog_head_config.low_rank", None),
        ("tts_config.cas_config.backbone_config.encoder.attn_logit_softcapping", 30.0),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(path, value):
    config, (*parents, key) = released_config(), path.split(".")
    section = config["model"]["speech_generation"]["model"]
    for parent in parents:
        section = section[parent]
    section[key] = value
    with pytest.raises(Unsupported, match=key):
        TalkerConfig.from_json(config)
