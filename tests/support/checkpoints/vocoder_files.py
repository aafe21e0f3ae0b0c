"""The vocoder's and the voice analysis's files with seeded random weights, and the reference code that reads them."""

import itertools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import torch
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array

from antiphon.kernels import normal
from antiphon.model_defs.base.sampler import stream_keys
from antiphon.model_defs.codecs.token2wav.hift import NOISE_STREAM
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.profiling.peers.references import reference

HIFT = "assets/token2wav/hift.pt"
TOKENIZER = "assets/token2wav/speech_tokenizer_v2_25hz.onnx"
SPEAKER = "assets/token2wav/campplus.onnx"


def write_vocoder_files(folder, full_size=False):
    """Writes hift.pt and both ONNX files into folder/assets/token2wav, and returns the folder."""
    folder = Path(folder)
    (folder / HIFT).parent.mkdir(parents=True, exist_ok=True)
    torch.save(hift_state(full_size), folder / HIFT)
    onnx.save(tokenizer_graph(full_size), folder / TOKENIZER)
    onnx.save(speaker_graph(), folder / SPEAKER)
    return folder


def parity_source(folder, full_size=False):
    """The real checkpoint that PARITY_WEIGHTS names, or else `folder` with generated files."""
    return os.environ.get("PARITY_WEIGHTS") or str(write_vocoder_files(folder, full_size))


def voice(seconds, rate, seed=0):
    """A gliding buzz in syllables, over a little noise and an offset."""
    time = np.arange(round(seconds * rate)) / rate
    buzz = sum(np.sin(2 * np.pi * n * (110 + 15 * seed + 20 * time) * time) / n for n in range(1, 20))
    noise = np.random.default_rng(seed).standard_normal(len(time))
    return (0.2 * buzz * np.sin(7 * time) ** 2 + 0.02 * noise + 0.01).astype(np.float32)


def hift_state(full_size=False):
    """The reference's own names and shapes. The pitch is voiced in most frames, and few samples are clamped."""
    random = torch.Generator().manual_seed(0)
    state = {}
    for name, like in _generator(*((512, 512) if full_size else (32, 16))).state_dict().items():
        values = torch.randn(like.shape, generator=random)
        if name.endswith(("original0", "alpha")):
            values = (values * 0.2).exp() * (0.25 if "convs2" in name or "conv_post" in name else 1)
        else:
            values *= like[0].numel() ** -0.5 if like.dim() > 1 else 0.1
        state[name] = values
    state["f0_predictor.classifier.weight"] *= 100
    state["conv_post.bias"][:9] -= 1
    return state


def tokenizer_graph(full_size=False):
    """Initialisers and node names as s3tokenizer's loader expects them. The nodes are not wired up to be run."""
    width, layers = (1280, 6) if full_size else (128, 2)
    random, numbers, nodes, tensors = np.random.default_rng(0), itertools.count(2220), [], []

    def tensor(name, *shape, scale=0.1, mean=0.0):
        tensors.append(from_array(random.standard_normal(shape, np.float32) * np.float32(scale) + mean, name))
        return name

    def node(name, *inputs):
        nodes.append(make_node(name.rsplit("/")[-1], inputs, [f"{name}_output_0"], name))

    def linear(path, inputs, outputs, weight=None, bias=None):
        node(
            f"{path}/MatMul",
            "x",
            tensor(weight or f"onnx::MatMul_{next(numbers)}", inputs, outputs, scale=inputs**-0.5),
        )
        if not path.endswith("key"):
            node(f"{path}/Add", tensor(bias or f"{path[1:].replace('/', '.')}.bias", outputs), "x")

    for index, inputs in enumerate((128, width)):
        weight = tensor(f"onnx::Conv_{2216 + 2 * index}", width, inputs, 3, scale=inputs**-0.5)
        node(f"/conv{index + 1}/Conv", "x", weight, tensor(f"onnx::Conv_{2217 + 2 * index}", width))
    for index in range(layers):
        block = f"/blocks.{index}"
        for norm in ("attn_ln", "mlp_ln"):
            gain = tensor(f"blocks.{index}.{norm}.weight", width, mean=1.0)
            node(f"{block}/{norm}/LayerNormalization", "x", gain, tensor(f"blocks.{index}.{norm}.bias", width))
        for projection in ("query", "key", "value", "out"):
            linear(f"{block}/attn/{projection}", width, width)
        node(f"{block}/attn/fsmn_block/Conv", "x", tensor(f"blocks.{index}.attn.fsmn_block.weight", width, 1, 31))
        linear(f"{block}/mlp/mlp.0", width, 4 * width)
        linear(f"{block}/mlp/mlp.2", 4 * width, width)
    linear("/quantizer/project_in", width, 8, "onnx::MatMul_2536", "quantizer.project_in.bias")
    node("/quantizer/Mul", "x", tensor("onnx::Mul_2540", 8))
    return make_model(make_graph(nodes, "tokenizer", [], [], tensors))


def speaker_graph(width=192):
    """Stands in for CAM++: [1, frames, 80] to [1, width], through a ReLU so that the fbank's mean matters."""
    weight = np.random.default_rng(1).standard_normal((80, width), np.float32) / 9
    nodes = [
        make_node("MatMul", ["input", "weight"], ["projected"]),
        make_node("Relu", ["projected"], ["active"]),
        make_node("ReduceMean", ["active"], ["output"], axes=[1], keepdims=0),
    ]
    given = make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["batch", "frames", 80])
    taken = make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["batch", width])
    graph = make_graph(nodes, "speaker", [given], [taken], [from_array(weight, "weight")])
    return make_model(graph, opset_imports=[make_opsetid("", 14)], ir_version=8)


def reference_hift(source, seed, exact_phase=True):
    """stepaudio2's HiFTGenerator on a checkpoint's file. Its calls draw the noise of a session opened with `seed`.

    With `exact_phase`, its pitch and sines are float64, so that its own rounding is not counted as our error.
    """
    stored = torch.load(Checkpoint(str(source)).file(HIFT), "cpu", weights_only=True)
    state = {name.removeprefix("generator."): tensor for name, tensor in stored.items()}
    generator = _generator(len(state["conv_pre.bias"]), len(state["f0_predictor.condnet.0.bias"]))
    generator.load_state_dict(state)
    keys = stream_keys(SimpleNamespace(seeds=torch.tensor([seed])), torch.tensor([0]), NOISE_STREAM)
    mix, sines, chunks = state["m_source.l_linear.weight"][0], generator.m_source.l_sin_gen.forward, itertools.count()

    def with_our_noise(hertz):
        # We draw the mix of the harmonics' noises directly. These are nine noises that have that mix.
        noise = normal(keys, torch.tensor([next(chunks)]), torch.arange(hertz.shape[1]))[..., None] * mix / mix.norm()
        with mock.patch.object(torch, "randn_like", noise.to):
            return sines(hertz)

    generator.m_source.l_sin_gen.forward = with_our_noise
    if exact_phase:
        generator.f0_predictor.double().register_forward_pre_hook(lambda _, given: given[0].double())
        generator.m_source.double().register_forward_hook(lambda _, __, results: [r.float() for r in results])
    return generator.eval()


def reference_token2wav():
    """The module of stepaudio2's `Token2wav`, whose constructor needs CUDA but whose methods are plain torch."""
    from transformers.audio_utils import mel_filter_bank

    def librosa_mel(sr, n_fft, n_mels, fmin, fmax):
        return mel_filter_bank(n_fft // 2 + 1, n_mels, fmin, fmax, sr, norm="slaney", mel_scale="slaney").T

    stand_ins = {
        "librosa": SimpleNamespace(),
        "librosa.filters": SimpleNamespace(mel=librosa_mel),
        "hyperpyyaml": SimpleNamespace(load_hyperpyyaml=None),
        "s3tokenizer": SimpleNamespace(),
    }
    return reference("stepaudio2.token2wav", stand_ins)


def reference_stream(generator):
    """One utterance through `Token2wav.stream`, as a function from (mel [T, 80], final) to samples."""
    empty = torch.zeros(0, 0, 0, 0, 0)
    streamer = SimpleNamespace(
        hift=generator,
        flow=mock.Mock(),
        float16=False,
        n_timesteps=10,
        cache=(None, None, None, empty, None),
        stream_cache={"estimator_att_cache": empty, "conformer_att_cache": empty},
        hift_cache_dict={"mel": torch.zeros(1, 80, 0), "source": torch.zeros(1, 1, 0), "speech": torch.zeros(1, 0)},
        mel_cache_len=8,
        source_cache_len=3840,
        speech_window=torch.from_numpy(np.hamming(7680)),
    )
    module = reference_token2wav()

    def stream(mel, final):
        streamer.flow.inference_chunk.return_value = mel.T[None], streamer.stream_cache
        with mock.patch.object(module, "torch", mock.MagicMock(concat=torch.concat)):  # it puts its codes on CUDA
            return torch.from_numpy(module.Token2wav.stream(streamer, [], None, final, return_waveform=True)[0])

    return stream


def _generator(width, pitch_width):
    module = reference("stepaudio2.flashcosyvoice.modules.hifigan")
    return module.HiFTGenerator(base_channels=width, f0_predictor=module.ConvRNNF0Predictor(cond_channels=pitch_width))
