"""VoiceChat's transcript head against NeMo's RNN-T decoder, and the turn guards that it feeds."""

from unittest import mock

import pytest
import torch
from voicechat_parts import nemo_transcript_head, transcript_config

from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.voicechat.config import BOS, EOS, PAD, TranscriptConfig
from antiphon.model_defs.voicechat.thinker import FREE
from antiphon.model_defs.voicechat.transcript import FRAME_TOKENS, TranscriptHead
from antiphon.model_defs.voicechat.turn_guards import TurnGuards


@torch.no_grad()
def test_a_batch_of_streams_equals_nemos_greedy_decoder_at_the_real_size():
    config, cpu = transcript_config(1024, 640, 1024), torch.device("cpu")
    theirs, greedy = nemo_transcript_head(config)
    theirs.rnnt_joint.joint_net[-1].bias[-1] += 25  # so that frames have no token, some, or the most
    weights = Weights("theirs", {name: t.clone for name, t in theirs.state_dict().items()}, cpu, Precision.FLOAT32)
    ours = TranscriptHead(TranscriptConfig.from_json({"_rnnt_merge_info": config}), 1024, weights, Memory(3, cpu))
    weights.finish()
    encoded, slots = torch.randn(3, 40, 1024, generator=torch.Generator().manual_seed(0)), torch.tensor([3, 1, 2])
    logits, scores, counts = [], ours.logits, set()
    with mock.patch.object(ours, "logits", lambda *given: logits.append(scores(*given)) or logits[-1]):
        tokens = torch.stack([ours(slots, encoded[:, frame], torch.full((3,), frame)) for frame in range(40)], 1)
    logits = torch.stack(logits, 1).view(3, 40, FRAME_TOKENS, -1).log_softmax(-1)
    for row in range(3):
        expected, step = [], greedy._joint_step
        with mock.patch.object(greedy, "_joint_step", lambda *a, **k: expected.append(step(*a, **k)) or expected[-1]):  # noqa: B023
            hypothesis = greedy._greedy_decode(encoded[row, :, None], 40)
        spoken = tokens[row] != ours.blank
        assert (tokens[row][spoken].tolist(), spoken.nonzero()[:, 0].tolist()) == (
            hypothesis.y_sequence,
            hypothesis.timestamp,
        )
        steps = torch.arange(FRAME_TOKENS) <= spoken.sum(1, keepdim=True)
        print(f"largest difference {(logits[row][steps] - torch.cat(expected).flatten(1)).abs().max():.1e}")
        torch.testing.assert_close(logits[row][steps], torch.cat(expected).flatten(1), rtol=0, atol=1e-4)
        counts |= set(spoken.sum(1).tolist())
    assert counts > {0, 1, FRAME_TOKENS}


def forced(model, caller):
    """Where the guards force BOS or EOS. Each string has a character a frame: <, x and >, or w for a caller's word."""
    guards, found = TurnGuards(), []
    for frame in range(200):
        token = {"<": BOS, ">": EOS, "x": 50}.get(model[frame : frame + 1], PAD)
        if guards.next_token != FREE:
            found.append((frame, "<>"[(token := guards.next_token) == EOS]))
        guards.follow(token, caller[frame : frame + 1] == "w")
    return found


@pytest.mark.parametrize(
    ("model", "caller", "expected"),
    [
        ("", "", []),
        ("", "w w", [(18, "<")]),
        ("", "w" + " " * 12 + "w", []),  # stray words
        ("      <xx>", "w w", []),  # it answers by itself
        ("<xx>", " " * 50 + "ww", []),  # after its first turn, two frames are not speech
        ("<xx>", " " * 50 + "ww w", [(69, "<")]),
        ("<xx>", "    www", [(41, "<")]),  # not so soon after a turn opened
        ("<xx", "   www www", []),
        ("<xx", "     wwww", [(9, ">"), (41, "<")]),  # a barge-in, which is then answered
        ("<xxxxx", "", [(81, ">")]),  # 16 frames a token
        ("<xxxx", "", []),
    ],
)
def test_the_turn_guards(model, caller, expected):
    assert forced(model, caller) == expected
