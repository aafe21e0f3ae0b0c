"""The flow's sizes. A checkpoint gives them in flow.yaml."""

from dataclasses import dataclass
from pathlib import Path

from antiphon.model_defs.codecs.token2wav.inert_yaml import read_yaml
from antiphon.model_defs.loading.checkpoint import reading
from antiphon.scheduler.errors import WeightsError

CODES = 6561
SILENCE = 4218  # the code
CODE_RATE = 25
FRAMES_PER_CODE = 2
LOOKAHEAD_CODES = 3
MELS = 80
SPEAKER_WIDTH = 192


@dataclass(frozen=True)
class FlowConfig:
    """The sizes of the flow. The defaults are the released ones."""

    encoder_width: int = 512
    encoder_heads: int = 8
    encoder_hidden: int = 2048
    code_blocks: int = 6
    frame_blocks: int = 4
    width: int = 512
    heads: int = 8
    head_dim: int = 64
    hidden: int = 2048
    blocks: int = 16
    guidance: float = 0.7
    steps: int = 10
    prompt_codes: int = 150  # the most of a voice that is used


TINY = FlowConfig(32, 2, 64, 1, 1, 32, 2, 16, 64, 2, steps=2, prompt_codes=50)


def read_config(path: Path) -> FlowConfig:
    """Reads flow.yaml. A setting that it leaves out has the default of the class that it would be passed to."""
    with reading(path):
        flow = read_yaml(path).section("flow", "CausalMaskedDiffWithXvec")
        encoder = flow.section("encoder", "UpsampleConformerEncoderV2")
        solver = flow.section("decoder", "CausalConditionalCFM")
        dit = solver.section("estimator", "DiT")

        encoder_width, width = encoder.size("output_size", 256), dit.size("hidden_size", 256)
        config = FlowConfig(
            encoder_width=encoder_width,
            encoder_heads=encoder.size("attention_heads", 4),
            encoder_hidden=encoder.size("linear_units", 2048),
            code_blocks=encoder.size("num_blocks", 6),
            frame_blocks=encoder.size("num_up_blocks", 4),
            width=width,
            heads=dit.size("num_heads", 8),
            head_dim=dit.size("head_dim", 64),
            hidden=int(width * dit.number("mlp_ratio", 4.0)),
            blocks=dit.size("depth", 28),
            guidance=solver.number("inference_cfg_rate", 0.7),
        )
        flow.require("input_size", encoder_width, default=512)
        flow.require("vocab_size", CODES, default=5121)
        flow.require_defaults(output_size=MELS, spk_embed_dim=SPEAKER_WIDTH, output_type="mel", input_embedding=None)
        encoder.require("input_size", encoder_width, default=None)
        encoder.require_defaults(
            input_layer="linear",
            pre_lookahead_len=LOOKAHEAD_CODES,
            up_stride=FRAMES_PER_CODE,
            up_scale_factor=FRAMES_PER_CODE,
            pos_enc_layer_type="rel_pos_espnet",
            selfattention_layer_type="rel_selfattn",
            key_bias=True,
            normalize_before=True,
            activation_type="swish",
        )
        dit.require("in_channels", 4 * MELS, default=None)
        dit.require("out_channels", MELS, default=None)
        for section in (flow, solver, dit):  # the encoder's class ignores what it does not know
            section.finish()
    if encoder_width % config.encoder_heads or encoder_width % 2:
        raise WeightsError(f"flow.encoder.output_size in {path} must be even, and a multiple of attention_heads")
    return config
