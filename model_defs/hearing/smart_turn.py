"""Smart Turn, which judges from the sound of speech whether the speaker has finished."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from antiphon.model_defs.base.threads import stop_openmp_threads
from antiphon.model_defs.loading.checkpoint import Checkpoint, reading
from antiphon.model_defs.loading.onnx_file import read_onnx
from antiphon.model_defs.networks.whisper import RATE, LogMel
from antiphon.scheduler.errors import WeightsError
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import SessionCore

HUB = "pipecat-ai/smart-turn-v3"
FILE = "smart-turn-v3.2-cpu.onnx"
WINDOW_SAMPLES = 8 * RATE
MELS = 80


class SmartTurn:
    """Runs its ONNX graph, from a file, a folder or the hub, on CPU threads beside the engine's."""

    def __init__(self, source: str, threads: int) -> None:
        import onnxruntime

        if source.endswith(".onnx") and not Path(source).is_file():
            raise WeightsError(f"there is no file {source}")
        path = Path(source) if Path(source).is_file() else Checkpoint(source).file(FILE)
        read_onnx(path)  # refuses a graph that points to other files
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a pool would spin on the cores that the engine needs
        self._mel = LogMel(MELS, torch.device("cpu"))
        self._threads = ThreadPoolExecutor(threads, "antiphon-turn")
        with reading(path):
            self._graph = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
            self.probability(np.zeros(1, np.float32))

    async def finished(self, s: SessionCore, samples: Samples) -> float:
        return await s.result(self._threads.submit(self.probability, samples))

    def probability(self, samples: Samples) -> float:
        """The probability that the turn is complete at the end of this speech."""
        window = np.pad(samples[-WINDOW_SAMPLES:], (max(0, WINDOW_SAMPLES - len(samples)), 0))
        normalised = (window - window.mean()) / np.sqrt(window.var() + 1e-7)
        features = self._mel(torch.from_numpy(normalised)[None]).numpy()
        stop_openmp_threads()
        return float(self._graph.run(None, {"input_features": features})[0].item())
