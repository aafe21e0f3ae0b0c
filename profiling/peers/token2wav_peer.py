"""stepaudio2's token2wav on any device, as an oracle for tests and a peer for the benchmark."""

import ast
import io
import warnings
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from antiphon.model_defs.codecs.token2wav.config import FlowConfig
from antiphon.profiling.peers.references import reference, reference_path
from antiphon.scheduler.events import Samples

_CLASSES = {
    "flow": "cosyvoice2.flow.flow.CausalMaskedDiffWithXvec",
    "encoder": "cosyvoice2.transformer.upsample_encoder_v2.UpsampleConformerEncoderV2",
    "decoder": "cosyvoice2.flow.flow_matching.CausalConditionalCFM",
    "estimator": "cosyvoice2.flow.decoder_dit.DiT",
}
_MOST_FRAMES = 460  # a full cache and the longest chunk


def flow_yaml(c: FlowConfig) -> str:
    return f"""flow: !new:{_CLASSES["flow"]}
    input_size: {c.encoder_width}
    output_size: 80
    spk_embed_dim: 192
    output_type: 'mel'
    vocab_size: 6561
    encoder: !new:{_CLASSES["encoder"]}
        input_size: {c.encoder_width}
        output_size: {c.encoder_width}
        input_layer: 'linear'
        pre_lookahead_len: 3
        num_blocks: {c.code_blocks}
        num_up_blocks: {c.frame_blocks}
        up_stride: 2
        up_scale_factor: 2
        attention_heads: {c.encoder_heads}
        pos_enc_layer_type: 'rel_pos_espnet'
        selfattention_layer_type: 'rel_selfattn'
        key_bias: true
        linear_units: {c.encoder_hidden}
        dropout_rate: 0.1
        positional_dropout_rate: 0.1
        attention_dropout_rate: 0.1
        normalize_before: True
    decoder: !new:{_CLASSES["decoder"]}
        inference_cfg_rate: {c.guidance}
        estimator: !new:{_CLASSES["estimator"]}
            in_channels: 320
            out_channels: 80
            mlp_ratio: {c.hidden / c.width}
            depth: {c.blocks}
            num_heads: {c.heads}
            head_dim: {c.head_dim}
            hidden_size: {c.width}
"""


def build_flow(text: str, steps: int = 10) -> Any:
    """The reference's flow, on the CPU, from a flow.yaml. Only its own four classes can be named."""
    import yaml

    def build(loader: Any, node: Any) -> Any:
        module, _, name = node.tag.removeprefix("!new:").rpartition(".")
        kind, settings = getattr(reference(f"stepaudio2.{module}"), name), loader.construct_mapping(node, deep=True)
        with torch.device(
            "meta" if "estimator" in settings else "cpu"
        ):  # the solver has no weights, and 2 GiB of zeros
            return kind(**settings)

    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    for name in _CLASSES.values():
        loader.add_constructor(f"!new:{name}", build)
    flow = yaml.load(text, loader)["flow"]
    solver, dit = flow.decoder, flow.decoder.estimator
    attention = dit.blocks[0].attn
    # Its scratch buffers are written out for one size of model.
    dit.att_cache_buffer = torch.zeros(len(dit.blocks), 2, attention.num_heads, _MOST_FRAMES, 2 * attention.head_dim)
    dit.cnn_cache_buffer = torch.zeros(len(dit.blocks), 2, 2 * dit.in_proj.out_features, 2)
    solver.att_cache_buffer = torch.zeros(steps, *dit.att_cache_buffer.shape)
    solver.cnn_cache_buffer = torch.zeros(steps, *dit.cnn_cache_buffer.shape)
    solver.rand_noise = torch.randn(1, dit.out_channels, _MOST_FRAMES)
    return flow.eval().requires_grad_(False)


def build_hift(width: int) -> Any:
    """Builds the reference's vocoder. The released one has a width of 512."""
    module = reference("stepaudio2.flashcosyvoice.modules.hifigan")
    pitch = module.ConvRNNF0Predictor(cond_channels=width)
    return module.HiFTGenerator(base_channels=width, f0_predictor=pitch).eval()


def randomise(module: nn.Module, seed: int = 0) -> None:
    """Randomises every parameter, as a fresh DiT has gates of zero and would only echo its noise."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            values = values * 0.1 + name.endswith("weight")
        elif name != "input_embedding.weight":
            values *= parameter[0].numel() ** -0.5
        parameter.data.copy_(values)


class Peer:
    """One stream through the reference's own streaming methods, with their cache trim and their cross-fade."""

    def __init__(self, flow: Any, hift: Any, device: torch.device, steps: int = 10) -> None:
        kind = _streaming_class(device)
        self.inner = inner = kind.__new__(kind)  # its constructor wants CUDA, and files
        inner.flow, inner.hift, inner.n_timesteps, inner.float16 = flow, hift, steps, False
        inner.mel_cache_len, inner.source_cache_len = 8, 8 * 480
        inner.speech_window = torch.from_numpy(np.hamming(2 * inner.source_cache_len)).to(device)

    def start(self, codes: Tensor, speaker: Tensor, mel: Tensor) -> None:
        inner = self.inner
        inner._prepare_prompt = lambda _: (codes[None], len(codes), speaker[None], mel[None], len(mel))
        with redirect_stdout(io.StringIO()):
            inner.stream_cache, inner.hift_cache_dict = inner.set_stream_cache(None)

    def stream(self, codes: list[int], final: bool) -> Samples:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*autocast")
            samples: Samples = self.inner.stream(codes, None, last_chunk=final, return_waveform=True)[0]
        return samples


def _streaming_class(device: torch.device) -> Any:
    """`Token2wav` with `device='cuda'` changed, and without the imports that only its constructor needs."""
    path = reference_path("stepaudio2.token2wav")
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg == "device" and isinstance(node.value, ast.Constant):
            node.value.value = str(device)
    names: dict[str, Any] = {"torch": torch, "np": np}
    exec(compile(tree, path, "exec"), names)
    return names["Token2wav"]
