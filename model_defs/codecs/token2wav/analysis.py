"""What the codec needs to know of a voice, worked out once from its recording."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.codecs.token2wav import speech_tokenizer
from antiphon.model_defs.codecs.token2wav.config import MELS, SPEAKER_WIDTH
from antiphon.model_defs.codecs.token2wav.excitation import RATE
from antiphon.model_defs.codecs.token2wav.features import kaldi_fbank, prompt_mel, resample
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.onnx_file import read_onnx
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks import whisper
from antiphon.scheduler.errors import WeightsError
from antiphon.scheduler.events import Samples

SPEAKER_FILE = "assets/token2wav/campplus.onnx"

_CPU = torch.device("cpu")

Speaker = Callable[[Tensor], Tensor]  # an fbank [frames, 80] to [192], on the CPU


class Prompt(NamedTuple):
    """What the flow needs of a voice's recording."""

    codes: Tensor  # int64 [N], at 25 Hz
    speaker: Tensor  # [192]
    mel: Tensor  # [2N, 80]


class Analyser:
    """Makes a `Prompt` of a recording. It keeps nothing between calls, so any thread may call it."""

    def __init__(self, source: str, device: torch.device) -> None:
        self._device = device
        self._log_mel = whisper.LogMel(speech_tokenizer.MELS, _CPU)
        self._tokenizer = speech_tokenizer.SpeechTokenizer(source, device)
        self._speaker = _projection(source) if source in GENERATED else _campplus(Checkpoint(source))

    @torch.no_grad()
    def __call__(self, clip: Samples, rate: int) -> Prompt:
        """Analyses a mono `clip`, which lasts from 0.5 s to the 30 s that the tokenizer was trained on."""
        samples = torch.tensor(clip, dtype=torch.float32)
        narrow = resample(samples, rate, whisper.RATE)
        codes = self._tokenizer(self._log_mel(narrow[None])[0].to(self._device))
        fbank = kaldi_fbank(narrow)
        mel = prompt_mel(resample(samples, rate, RATE))
        mel = mel[torch.arange(2 * len(codes)).clamp_max(len(mel) - 1)]
        return Prompt(codes, self._speaker(fbank - fbank.mean(0)).to(self._device), mel.to(self._device))


def _projection(source: str) -> Speaker:
    """Stands in for the speaker network, CAM++, under generated weights. It tells voices apart by their spread."""
    weight = Weights(source, None, _CPU, Precision.FLOAT32).get("speaker.weight", SPEAKER_WIDTH, MELS)
    bias = weight[:, 0]  # so that silence, too, has a direction
    return lambda fbank: F.linear(fbank.std(0), weight, bias)


def _campplus(checkpoint: Checkpoint) -> Speaker:
    import onnxruntime

    path = checkpoint.file(SPEAKER_FILE)
    read_onnx(path)  # refuses a graph that points to other files
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a pool would spin on the cores that live sessions need

    def embed(fbank: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {name: fbank[None].numpy()})[0][0])

    with reading(path):
        session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        trial = embed(torch.zeros(200, MELS))
    if trial.shape != (SPEAKER_WIDTH,) or trial.dtype != torch.float32:
        raise WeightsError(f"{path} gives {trial.dtype} of shape {list(trial.shape)}, not {SPEAKER_WIDTH} in float32")
    return embed
