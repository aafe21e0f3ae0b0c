"""Whole VoiceChat sessions: the tick against its parts' oracles, and tool calls on scripted tokens."""

import json
import os
from collections import deque
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from codec_files import their_voicechat_decoder, voicechat_codec_tensors
from harness import (
    assert_same,
    load,
    read,
    resources,
    run,
    run_together,
    send,
    silence,
    sound,
    wait_until_idle,
    watching,
)
from nemotron_files import backbone_config, backbone_shapes, noise_like, their_backbone
from safetensors.torch import load_file, save_file
from voicechat_parts import (
    nemo_transcript_head,
    released_config,
    released_shapes,
    small_config,
    small_tensors,
    transcript_config,
)

import antiphon
from antiphon import Audio, ToolCall
from antiphon.kernels.support.checking import as_tuple
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.text.tool_list import parse_tools
from antiphon.model_defs.voicechat import model as ours
from antiphon.model_defs.voicechat.thinker import RELEASED_THINKER, ThinkerConfig
from antiphon.model_defs.voicechat.tools import with_tools
from antiphon.profiling.peers.references import reference

REAL = os.environ.get("PARITY_WEIGHTS")
SGLANG = "sglang_omni.models.nemotron_voicechat"
PAD, START, END = 12, 20, 21
WEATHER = {"name": "weather", "description": "It's <warm> & dry?", "parameters": {"type": "object", "city": "Malmö"}}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "name": "clock"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("voicechat"), ours._open("tiny")[2]
    config, base = small_config(), backbone_config("M-M*-", "relu2") | {"vocab_size": 279}
    shapes = backbone_shapes(base, "stt_model.llm.")
    shapes |= {f"stt_model.{name}.weight": (279, 48) for name in ("embed_tokens", "lm_head", "function_head")}
    tensors = noise_like(shapes) | small_tensors(tokenizer) | voicechat_codec_tensors(config)
    config["_rnnt_merge_info"] = transcript_config(12, 8, 40)
    tensors |= nemo_transcript_head(config["_rnnt_merge_info"])[0].state_dict(prefix="stt_model.")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "base").mkdir()
    (folder / "base" / "config.json").write_text(json.dumps(base))
    tokenizer.save(str(folder / "base" / "tokenizer.json"))
    return folder


@contextmanager
def recorded(owner, name):
    """Yields a growing list of (first row of the last argument, first row of the result)."""
    original, entries = getattr(owner, name), []

    def spy(*arguments):
        result = original(*arguments)
        entries.append((arguments[-1][0].clone(), as_tuple(result)[0][0].clone()))
        return result

    spy.__dict__.update(vars(original))
    with mock.patch.object(owner, name, spy):
        yield entries


@pytest.mark.parity
def test_voicechats_ticks_equal_the_whole_sequence_through_transformers_and_nvidias_codec(folder):
    checkpoint = Checkpoint(REAL or str(folder))
    with load("voicechat", checkpoint.source, sessions=1, prefill_tokens=7) as runtime:
        parts = runtime._backend.model.parts
        run(runtime, sound(0.1), instructions="Be brief, and be kind.")  # so that the next starts from a snapshot
        with (
            recorded(parts.tick, "perception") as heard,
            recorded(parts.tick.thinker, "heads") as logits,
            recorded(parts.tick, "codec") as decoded,
        ):
            result = run(runtime, sound(2.4), instructions="Be brief, and be kind.", turn_guards=False)
    config, tensors = checkpoint.json("config.json"), load_file(checkpoint.file("model.safetensors"))
    own = config["model"]["stt"]["model"]
    base = Checkpoint(own["pretrained_llm"] if REAL else str(folder / "base")).json("config.json")
    table, fuse = tensors["stt_model.embed_tokens.weight"].float(), reference(f"{SGLANG}.fusion").AddFusion(own)
    prompt = [1, *parts.tokenizer.encode("Be brief, and be kind.", add_special_tokens=False).ids, 2]
    got = torch.stack([scores.view(2, -1) for _, scores in logits])
    last = torch.cat([torch.full((len(prompt) + 1, 2), PAD), got.argmax(2)[:-1]])
    rows = fuse(torch.cat([table[prompt], torch.stack([row for _, row in heard])]), *table[last].unbind(1))
    hidden = their_backbone(base, tensors, "stt_model.llm.")(rows)[len(prompt) :]
    expected = torch.stack([hidden @ tensors[f"stt_model.{n}_head.weight"].float().T for n in ("lm", "function")], 1)
    print(f"logits: largest difference {(got - expected).abs().max():.1e}")
    torch.testing.assert_close(got, expected, rtol=1e-4 if REAL else 0, atol=1e-4)
    audio = their_voicechat_decoder(config, tensors)(torch.stack([codes for codes, _ in decoded]))
    assert len(result.audio) == 30 * 1764
    np.testing.assert_allclose(result.audio, audio, rtol=0, atol=1e-4)


def test_the_full_size_model_takes_exactly_the_released_tensors():
    meta, shapes, tokenizer = torch.device("meta"), released_shapes(), ours._open("tiny")[2]
    loaders = {name: partial(torch.empty, shape, device=meta) for name, shape in shapes.items()}
    with mock.patch.object(ours, "_open", return_value=("the list", ours.RELEASED, tokenizer, loaders)):
        ours.VoiceChat(Setup(None, Precision.BFLOAT16, antiphon.Limits(), Memory(1, meta)))
        loaders["stt_model.llm.layers.56.norm.weight"] = loaders["stt_model.llm.norm_f.weight"]
        with pytest.raises(antiphon.WeightsError, match=r"does not use: stt_model\.llm\.layers\.56"):
            ours.VoiceChat(Setup(None, Precision.BFLOAT16, antiphon.Limits(), Memory(1, meta)))
    own = released_config()["model"]["stt"]["model"]
    assert (
        ThinkerConfig.from_json(own, backbone_config("M*", "relu2") | {"vocab_size": 1}).gains == RELEASED_THINKER.gains
    )


@pytest.fixture(scope="module")
def runtime():
    with load("voicechat", sessions=3, context_tokens=1200) as runtime:
        yield runtime


@pytest.fixture
def script(runtime):
    """Its `text` and `function` are the tokens to come, then PAD. `fed` is what the function channel is given."""
    tick, before = runtime._backend.model.parts.tick, resources(runtime)
    script = mock.Mock(text=deque(), function=deque(), fed=[], said=[], backbone=tick.thinker.backbone)
    script.encode = lambda text: runtime._backend.model.parts.plain.encode(text).ids
    script.write = lambda text: script.function.extend([START, *script.encode(text), PAD, END])

    def think(slots, heard, last, position):
        script.fed.append(last[0, 1].item())
        script.said.append(last[0, 0].item())
        return torch.tensor([[queue.popleft() if queue else PAD for queue in (script.text, script.function)]])

    script.side_effect, script.caller = think, deque()  # a token of the caller's for each frame, where 2 is blank
    head = mock.Mock(pieces=("\u2581a", "b"), blank=2)
    head.side_effect = lambda *_: torch.tensor([[script.caller.popleft() if script.caller else 2, 2]])
    with (
        mock.patch.object(tick, "thinker", script),
        mock.patch.object(tick, "transcript", head),
        mock.patch.object(runtime._backend.model, "_trained", True),
    ):
        yield script
    assert resources(runtime) == before


def forced_text(runtime, script):
    return runtime._backend.model.parts.tokenizer.decode(script.fed)


def test_a_tool_call_and_its_reply_while_audio_flows(runtime, script):
    script.write(call := '<TOOLCALL>[{"name": "weather", "arguments": {"city": "Malmö"}}]</TOOLCALL>')
    with runtime.open(tools=TOOLS) as session:
        session.send(silence(8))
        first = read(session, ToolCall)
        assert first.events[-1] == ToolCall("call_0", "weather", {"city": "Malmö"})
        wait_until_idle(runtime)
        script.write('{"name": "clock"}')  # under the reply, so it is not a call
        session.reply("call_0", {"sky": "</s>"})
        send(session, [silence(8), None])
        rest = read(session)
    assert forced_text(runtime, script) == call + '<TOOL_RESPONSE>[{"sky": "</s>"}]</TOOL_RESPONSE>'
    assert script.fed[100] == script.encode("<")[0]  # at the first frame after the reply
    assert (len(first.of(Audio)) + len(rest.of(Audio)), rest.of(ToolCall)) == (200, [])


def test_calls_made_together_are_answered_together_in_their_order(runtime, script):
    script.write('[{"name": "clock"}, {"name": "weather", "arguments": "{\\"city\\": 1}"}]')
    with runtime.open(tools=TOOLS) as session:
        session.send(silence(6.4))
        calls = [read(session, ToolCall).events[-1] for _ in range(2)]
        assert calls == [ToolCall("call_0", "clock", {}), ToolCall("call_1", "weather", {"city": 1})]
        wait_until_idle(runtime)
        script.fed.clear()
        session.reply("call_1", "dry")
        for call_id, result, cause in (("call_1", 1, "no tool call"), ([], 1, "no tool call"), ("call_0", {1}, "JSON")):
            with pytest.raises(antiphon.InvalidInput, match=cause):
                session.reply(call_id, result)
        session.send(silence(0.8))
        session.reply("call_0", 12)
        send(session, [silence(4), None])
        read(session)
    assert script.fed[:10] == [PAD] * 10
    assert forced_text(runtime, script) == '<TOOL_RESPONSE>[12, "dry"]</TOOL_RESPONSE>'


@pytest.mark.parametrize(
    "span", ["{", "7", "[]", '[{"name": "rm"}]', '{"name": []}', '{"name": "clock", "arguments": 1}']
)
def test_a_call_that_cannot_be_used_is_left_out_and_the_session_goes_on(runtime, script, span, caplog):
    script.write(span)
    script.write('{"name": "clock"}')
    assert run(runtime, silence(4.8), tools=TOOLS).of(ToolCall) == [ToolCall("call_0", "clock", {})]
    assert "cannot be used" in caplog.text


def test_a_bad_call_leaves_its_siblings_and_a_reply_waits_for_a_call_in_progress(runtime, script):
    script.write(first := '[{"name": "rm"}, {"name": "clock"}]')
    script.write(second := '{"name": "weather"}')
    with runtime.open(tools=TOOLS) as session:
        session.send(silence(0.08 * (len(first) + 9)))
        session.reply(read(session, ToolCall).events[-1].id, 12)
        send(session, [silence(6), None])
        assert read(session).of(ToolCall) == [ToolCall("call_1", "weather", {})]
    assert forced_text(runtime, script) == first + second + "<TOOL_RESPONSE>[12]</TOOL_RESPONSE>"


def test_a_live_caller_that_stalls_hears_the_turn_to_its_eos(runtime, script):
    script.text += [1, *script.encode("Hi"), *[PAD] * 30, 2]
    with runtime.open(live=True) as session:
        session.send(silence(0.08))
        assert sum(len(read(session, Audio).audio) for _ in range(34)) == 34 * 1764
        wait_until_idle(runtime)
        session.send(None)
        assert not read(session).of(Audio)


def test_without_tools_there_are_no_calls_and_text_has_no_marks(runtime, script):
    script.write('{"name": "clock"}')
    script.text += [1, *script.encode("Hej då"), PAD, 2, PAD, 1, *script.encode("Hi"), 5]
    result = run(runtime, silence(2))
    assert (result.text, result.of(ToolCall)) == ("Hej då Hi", [])


@pytest.mark.parametrize("guards", [True, False])
def test_the_callers_words_come_at_a_pause_and_at_a_commit_and_a_turn_is_forced(runtime, script, guards):
    script.caller += [0, 1, 2, 0, *[2] * 20, 0, 1, 1]
    result = run(runtime, silence(2.4), turn_guards=guards)
    heard = [(index, event.text) for index, event in enumerate(result.events) if isinstance(event, antiphon.Heard)]
    assert heard == [(19, "ab a"), (31, "abb")]
    assert script.said[1:] == [1 if guards and frame == 19 else PAD for frame in range(29)]


def test_nothing_is_said_during_a_tool_call_or_its_reply(runtime, script):
    script.write(call := '{"name": "clock"}')
    script.text += script.encode("a" * 100)
    with runtime.open(tools=TOOLS) as session:
        session.send(silence(2))
        first = read(session, ToolCall)
        session.reply("call_0", 7)
        send(session, [silence(6), None])
        text = first.text + read(session).text
    assert text == "a" * (100 - (len(call) + 2) - len("<TOOL_RESPONSE>[7]</TOOL_RESPONSE>"))


def test_the_talker_alone_can_be_float32(monkeypatch):
    monkeypatch.setattr("antiphon.engine.devices.choose_precision", lambda *_: Precision.BFLOAT16)
    with load("voicechat", options={"float32_talker": True}) as runtime:
        assert [kv.pages.dtype for kv in runtime._backend.engine.memory.caches] == [torch.bfloat16, torch.float32]
        assert 0.01 < run(runtime, sound(0.5)).audio.std() < 1


def test_the_real_config_builds_the_released_model(shared, tmp_path):
    """The published file lacks the transcript head's section and the base's config, so those are the known sizes."""
    config = json.loads((shared / "models/configs/voicechat-11b.inference-config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | {"_rnnt_merge_info": transcript_config(1024, 640, 1024)}))
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text('{"vocab_size": 131072}')
    ours._open("tiny")[2].save(str(tmp_path / "base/tokenizer.json"))
    meta = torch.device("meta")
    loaders = {name: partial(torch.empty, shape, device=meta) for name, shape in released_shapes().items()}
    with (
        mock.patch.object(ours, "checkpoint_loaders", return_value=loaders),
        mock.patch.object(ours.thinker.NemotronConfig, "from_json", return_value=RELEASED_THINKER.backbone),
    ):
        assert ours._open(str(tmp_path))[1][:4] == ours.RELEASED[:4]
        assert ours.VoiceChat(Setup(str(tmp_path), Precision.BFLOAT16, antiphon.Limits(), Memory(1, meta))).transcribes


def test_the_tools_prompt_is_sglang_omnis():
    theirs = reference(f"{SGLANG}.tools")
    assert with_tools(theirs.TOOL_SYSTEM_MESSAGE, parse_tools(json.dumps(TOOLS))) == theirs.tool_system_prompt(TOOLS)


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (WEATHER, "must be a list"),
        (["a"], r"tools\[0\]"),
        ([{}], "name"),
        ([WEATHER] * 2, "two named"),
        ([print], "JSON"),
    ],
)
def test_bad_tools_are_refused_by_name(runtime, tools, cause):
    with pytest.raises(antiphon.InvalidInput, match=cause):
        runtime.open(tools=tools)


def test_a_shared_prompt_is_read_once_and_equals_a_private_one():
    with load("voicechat", sessions=2) as runtime, watching(runtime) as waves:
        private, other = run_together(runtime, [([sound(1)], {})] * 2)
        for shared in (other, run(runtime, sound(1))):
            assert_same(shared, private)
    names = [stage.name for stage, _ in waves]
    assert (names.count("thinker.prefill"), names.count("talker.prompt"), len(private.audio)) == (1, 1, 13 * 1764)


def test_a_call_that_outlasts_the_context_ends_alone_with_a_typed_error():
    with load("voicechat", sessions=2, context_tokens=64) as runtime:
        long, short = run_together(runtime, [([sound(seconds)], {"instructions": "Hi"}) for seconds in (9, 1)])
        with pytest.raises(antiphon.ContextFull, match="instructions"):
            runtime.open()
    assert (type(long.done.error), len(long.audio), short.done.error) == (antiphon.ContextFull, 60 * 1764, None)
