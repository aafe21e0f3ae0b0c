"""Real weights and public recordings, for the tests that check meaning."""

import csv
import json
import re
from functools import cache
from pathlib import Path

import jiwer
import numpy as np
import soxr
import torch
from harness import run
from huggingface_hub import hf_hub_download

import antiphon
from antiphon.audio.files import read_audio

SMALLEST = {"ear": "openai/whisper-tiny", "thinker": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PIPECAT_AUDIO = Path(__file__).parents[2] / "build" / "references" / "pipecat" / "audio"
SMART_TURN = str(PIPECAT_AUDIO / "turn" / "smart_turn" / "data" / "smart-turn-v3.2-cpu.onnx")
_NUMBERS = {"4": "four", "7": "seven", "8": "eight", "20": "twenty"}


def voice_file(name="en_US-ljspeech-medium"):
    locale, speaker, quality = name.split("-")
    path = f"en/{locale}/{speaker}/{quality}/{name}.onnx"
    hf_hub_download("rhasspy/piper-voices", path + ".json")
    return Path(hf_hub_download("rhasspy/piper-voices", path))


def noiseless_voice(folder, name):
    """A copy whose settings turn both kinds of noise off, which makes Piper's own graph deterministic."""
    original = voice_file(name)
    settings = json.loads(Path(f"{original}.json").read_bytes())
    settings["inference"] |= {"noise_scale": 0, "noise_w": 0}
    (folder / f"{name}.onnx.json").write_text(json.dumps(settings))
    (folder / f"{name}.onnx").symlink_to(original)
    return folder / f"{name}.onnx"


def recording(path):
    """Mono, at 16 kHz."""
    blocks = list(read_audio(path))
    return soxr.resample(np.concatenate([samples for samples, _ in blocks]), blocks[0][1], 16_000)


@cache
def _piper():
    return antiphon.Runtime("piper", device="cpu")


@cache
def spoken(text, voice="en_US-john-medium"):
    """A caller who says this, at 16 kHz, with no silence at either end."""
    samples = soxr.resample(run(_piper(), text, voice=voice).audio, 22_050, 16_000)
    loud = np.flatnonzero(abs(samples) > 0.02 * abs(samples).max())
    return samples[max(0, loud[0] - 400) : loud[-1]]


def clips(shared):
    with open(shared / "speech" / "clips.tsv", encoding="utf-8") as table:
        return [(shared / "speech" / row["file"], row["transcript"]) for row in csv.DictReader(table, delimiter="\t")]


def words(text):
    return " ".join(_NUMBERS.get(word, word) for word in re.findall(r"[a-z\d']+", text.lower()))


def wer(references, hypotheses):
    """In points, over all words."""
    return 100 * jiwer.wer([words(text) for text in references], [words(text) for text in hypotheses])


def transformers_hears(name, recordings):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    features = processor(recordings, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe", max_new_tokens=100)
    return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]


@cache
def _wav2vec2():
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    name = "facebook/wav2vec2-base-960h"
    return Wav2Vec2Processor.from_pretrained(name), Wav2Vec2ForCTC.from_pretrained(name)


def recognise(samples, rate):
    """By wav2vec 2.0, which shares nothing with our models and has no language model to cover for a lost word."""
    processor, model = _wav2vec2()
    padded = np.pad(soxr.resample(samples, rate, 16_000), 4000)
    with torch.inference_mode():
        logits = model(processor(padded, sampling_rate=16_000, return_tensors="pt").input_values).logits
    return processor.decode(logits[0].argmax(-1)).lower()
