"""A Piper voice with several speakers and random weights, exported from Piper's own training code."""

import json
import warnings

import torch
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP
from piper.train.vits.models import SynthesizerTrn

SPEAKERS = {"ada": 0, "bo": 1, "0": 2, "cy": 3}  # LibriTTS's speakers have numbers for names too


class _Inference(SynthesizerTrn):
    def forward(self, ids, lengths, scales, speaker):
        noise, length, duration_noise = scales[0], scales[1], scales[2]
        return self.infer(ids, lengths, speaker, noise, length, duration_noise)[0].unsqueeze(1)


def write_voice(path):
    """Writes `path` and its settings, with both kinds of noise off."""
    with warnings.catch_warnings(), torch.random.fork_rng(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        model = _Inference(
            n_vocab=256,
            spec_channels=8,
            segment_size=8,
            inter_channels=32,
            hidden_channels=32,
            filter_channels=48,
            n_heads=2,
            n_layers=1,
            kernel_size=3,
            p_dropout=0,
            resblock="2",
            resblock_kernel_sizes=(3, 5),
            resblock_dilation_sizes=((1, 2), (2, 6)),
            upsample_rates=(8, 8, 4),
            upsample_initial_channel=32,
            upsample_kernel_sizes=(16, 16, 8),
            n_speakers=len(SPEAKERS),
            gin_channels=24,
        ).eval()
        model.dec.remove_weight_norm()
        for parameter in model.parameters():  # the flows start at zero, which would hide the speaker
            parameter += 0.1 * torch.randn_like(parameter)
        example = torch.randint(256, (1, 50)), torch.tensor([50]), torch.tensor([0.667, 1, 0.8]), torch.tensor([0])
        torch.onnx.export(
            model,
            example,
            path,
            dynamo=False,
            opset_version=15,
            input_names=["input", "input_lengths", "scales", "sid"],
            output_names=["output"],
            dynamic_axes={"input": {0: "batch", 1: "phonemes"}, "input_lengths": {0: "batch"}, "output": {2: "time"}},
        )
    settings = {
        "audio": {"sample_rate": 22_050},
        "espeak": {"voice": "en-us"},
        "inference": {"noise_scale": 0, "noise_w": 0, "length_scale": 1.5},
        "num_symbols": 256,
        "num_speakers": len(SPEAKERS),
        "speaker_id_map": SPEAKERS,
        "default_speaker_id": 1,
        "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
    }
    path.with_suffix(".onnx.json").write_text(json.dumps(settings))
    return path
