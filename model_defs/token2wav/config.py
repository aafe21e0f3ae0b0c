"""The flow's sizes. A checkpoint gives them in flow.yaml, whose tags name Python classes: it is read as inert data."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from antiphon.model_defs.checkpoint import reading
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
    """The defaults are the released sizes."""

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
    """A setting that the file leaves out has the default of the class that it would be passed to."""
    import yaml

    with reading(path):
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        root = _Section(path, "", document, None)
        flow = root.section("flow", "CausalMaskedDiffWithXvec")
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


class _Section:
    """One mapping of the file, as the parser's nodes. Only plain scalars are ever turned into values."""

    def __init__(self, path: Path, prefix: str, node: Any, root: "_Section | None") -> None:
        if node is None or node.id != "mapping":
            raise WeightsError(f"{prefix[:-1] or 'the top level'} in {path} is not a mapping")
        self._path, self._prefix, self._root = path, prefix, root or self
        self._nodes = {key.value: value for key, value in node.value}
        self._unread = set(self._nodes)

    def section(self, key: str, kind: str) -> "_Section":
        if key not in self._nodes:
            raise WeightsError(f"{self._path} lacks {self._prefix}{key}")
        self._unread.discard(key)
        node = self._nodes[key]
        if not (node.tag.startswith("!new:") and node.tag.endswith(f".{kind}")):
            raise self._refusal(key, node.tag, f"a {kind}")
        return _Section(self._path, f"{self._prefix}{key}.", node, self._root)

    def size(self, key: str, default: int) -> int:
        value = self._value(key, default)
        if type(value) is not int or value < 1:
            raise self._refusal(key, value, "a positive whole number")
        return value

    def number(self, key: str, default: float) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 < value < float("inf"):
            raise self._refusal(key, value, "a positive number")
        return float(value)

    def require(self, key: str, wanted: object, default: object) -> None:
        if (value := self._value(key, default)) != wanted:
            raise self._refusal(key, value, repr(wanted))

    def require_defaults(self, **defaults: object) -> None:
        for key, default in defaults.items():
            self.require(key, default, default)

    def finish(self) -> None:
        if self._unread:
            raise WeightsError(f"{self._prefix}{min(self._unread)} in {self._path} is not a supported setting")

    def _value(self, key: str, default: object) -> Any:
        import yaml

        self._unread.discard(key)
        if (node := self._nodes.get(key)) is None:
            return default
        if node.tag == "!ref" and (name := re.fullmatch(r"<(\w+)>", str(node.value))):
            node = self._root._nodes.get(name[1], node)
        if node.id != "scalar" or not re.fullmatch(r"tag:yaml.org,2002:(int|float|bool|str|null)", node.tag):
            raise self._refusal(key, node.tag, "a plain value")
        return yaml.constructor.SafeConstructor().construct_object(node)

    def _refusal(self, key: str, value: object, wanted: str) -> WeightsError:
        return WeightsError(f"{self._prefix}{key} in {self._path} is {value!r}, and only {wanted} is supported")
