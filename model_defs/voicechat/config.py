"""The sizes and settings of VoiceChat's perception and talker, from the checkpoint's NeMo-style config.json."""

from dataclasses import dataclass, replace
from typing import Any, Self

from antiphon.model_defs.loading.checkpoint import require
from antiphon.scheduler.errors import Unsupported

Json = dict[str, Any]

BOS, EOS, PAD = 1, 2, 12  # of the text channel


@dataclass(frozen=True)
class PerceptionConfig:
    mels: int
    channels: int  # of the subsampling
    width: int
    mlp_width: int
    layers: int
    heads: int
    past_frames: int  # that attention sees beside the new one
    taps: int

    @classmethod
    def from_json(cls, config: Json) -> Self:
        whole = config["model"]["stt"]["model"]["perception"]
        mel, encoder = whole["preprocessor"], whole["encoder"]
        part, (past, *_) = "perception", encoder["att_context_size"]
        require(part, whole, modality_adapter_quantizer_levels=None)
        require(
            part, whole["modality_adapter"], _target_="nemo.collections.speechlm2.modules.perception.IdentityConnector"
        )
        require(part, mel, sample_rate=16_000, n_fft=512, window_size=0.025, window_stride=0.01, exact_pad=False)
        require(part, mel, normalize="NA", preemph=0.97, mag_power=2, frame_splicing=1)
        require(part, mel, log=True, log_zero_guard_type="add", log_zero_guard_value=2**-24)
        require(part, encoder, subsampling="dw_striding", subsampling_factor=8, causal_downsampling=True)
        require(part, encoder, self_attention_model="rel_pos", untie_biases=True, att_context_style="chunked_limited")
        require(part, encoder, conv_context_size="causal", conv_norm_type="layer_norm")
        require(part, encoder, use_bias=False, xscaling=False, reduction=None, feat_out=-1)
        require(part, encoder, att_context_size=[max(past, 0) if isinstance(past, int) else 0, 0])
        return cls(
            mels=mel["features"],
            channels=encoder["subsampling_conv_channels"],
            width=encoder["d_model"],
            mlp_width=encoder["d_model"] * encoder["ff_expansion_factor"],
            layers=encoder["n_layers"],
            heads=encoder["n_heads"],
            past_frames=past,
            taps=encoder["conv_kernel_size"],
        )


@dataclass(frozen=True)
class TranscriptConfig:
    """The sizes of the RNN-T head, and its pieces of text. Blank is the token after the last piece."""

    pieces: tuple[str, ...]
    width: int = 640
    layers: int = 2
    joint_width: int = 640

    @classmethod
    def from_json(cls, config: Json) -> Self | None:
        """None if the config describes no such head."""
        if not (head := config.get("_rnnt_merge_info")):
            return None
        decoder, joint, part = head["decoder_config"], head["joint_config"], "transcript head"
        require(part, decoder, blank_as_pad=True, normalization_mode=None)
        require(part, joint["jointnet"], activation="relu")
        predictor, pieces = decoder["prednet"], tuple(joint["vocabulary"])
        return cls(pieces, predictor["pred_hidden"], predictor["pred_rnn_layers"], joint["jointnet"]["joint_hidden"])


@dataclass(frozen=True)
class GemmaConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    head_dim: int

    @classmethod
    def from_json(cls, part: str, config: Json) -> Self:
        """Reads the sizes. The release leaves all else to transformers' defaults, which are constants here."""
        require(part, config, num_key_value_heads=config["num_attention_heads"], query_pre_attn_scalar=256)
        require(part, config, hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6, attention_bias=False)
        require(part, config, rope_scaling=None, rope_parameters=None, layer_types=None)
        sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"
        return cls(*(config[key] for key in sizes))


@dataclass(frozen=True)
class MixtureConfig:
    mlp_width: int
    layers: int
    components: int
    rank: int
    min_log_std: float = -4.0
    exponent: float = 3.0  # of the schedule by which passes fix codebooks
    top_p: float = 0.95
    noise_scale: float = 0.001


@dataclass(frozen=True)
class TalkerConfig:
    backbone: GemmaConfig
    speller: GemmaConfig  # the encoder of a token's characters
    mixture: MixtureConfig
    window: int  # positions that a local layer sees, its own included
    latent: int
    codebook_size: int
    codebooks: int = 31
    vocabulary: int = 131_072  # for generated weights. It is in no config, and a checkpoint's tensors give their own
    global_every: int = 6  # layers
    guidance: float = 0.2  # 0 is off, which halves the pages
    silence_on_eos: bool = True
    voice: str = "Aria"

    @classmethod
    def from_json(cls, config: Json) -> Self:
        speech = config["model"]["speech_generation"]["model"]
        tts, part = speech["tts_config"], "talker"
        backbone, head = tts["backbone_config"], tts["mog_head_config"]
        speller = tts["cas_config"]["backbone_config"]["encoder"]
        require(part, speech, eos_token="</s>", pad_token="<SPECIAL_12>", use_system_prompt=False)
        require(part, tts, backbone_type="gemma3_text", pretrained_text_name=None, context_hidden_size=None)
        require(part, tts, disable_eos_prediction=True, random_target_masking=False)
        require(part, tts, use_audio_prompt_frozen_projection=True, audio_prompt_encoder_config=None)
        require(part, tts, use_gated_fusion_for_text_audio=True, use_subword_flag_emb=True, use_bos_eos_emb=True)
        require(part, backbone, rope_theta=1e6, rope_local_base_freq=1e4, attn_logit_softcapping=None)
        require(part, backbone, use_bidirectional_attention=False)
        require(part, head, eps=1e-6, low_rank=head.get("low_rank") or 64)
        require("text encoder", tts["cas_config"], backbone_type="t5gemma")
        require("text encoder", speller, hidden_size=backbone["hidden_size"], sliding_window=4096)
        require("text encoder", speller, rope_theta=1e4, attn_logit_softcapping=50)
        if not isinstance(top_p := speech["inference_top_p_or_k"], float):  # to NeMo, a whole number is top-k
            raise Unsupported(f"the talker's inference_top_p_or_k is not supported: {top_p!r}")
        return cls(
            backbone=GemmaConfig.from_json(part, backbone),
            speller=GemmaConfig.from_json("text encoder", speller),
            mixture=MixtureConfig(
                mlp_width=head["intermediate_size"],
                layers=head["num_layers"],
                components=head["num_predictions"],
                rank=head["low_rank"],
                min_log_std=head["min_log_std"],
                exponent=tts["exponent"],
                top_p=top_p,
                noise_scale=speech["inference_noise_scale"],
            ),
            window=backbone["sliding_window"],
            latent=tts["latent_size"],
            codebook_size=tts["codebook_size"],
            codebooks=tts["num_quantizers"],
            global_every=backbone.get("sliding_window_pattern", cls.global_every),
            guidance=max(speech["inference_guidance_scale"], 0.0) * speech.get("inference_guidance_enabled", True),
            silence_on_eos=speech.get("inference_force_speech_silence_on_eos", True),
            voice=config["model"].get("inference_speaker_name") or cls.voice,
        )


RELEASED_PERCEPTION = PerceptionConfig(
    mels=128, channels=256, width=1024, mlp_width=4096, layers=24, heads=8, past_frames=70, taps=9
)
TINY_PERCEPTION = PerceptionConfig(
    mels=16, channels=8, width=32, mlp_width=64, layers=2, heads=2, past_frames=5, taps=3
)

RELEASED_TRANSCRIPT = TranscriptConfig(tuple(f"\u2581{number}" for number in range(1024)))  # not the real pieces
TINY_TRANSCRIPT = TranscriptConfig(("\u2581a", "b"), width=8, joint_width=8)

RELEASED_TALKER = TalkerConfig(
    backbone=GemmaConfig(width=1152, mlp_width=4608, layers=28, heads=16, head_dim=72),
    speller=GemmaConfig(width=1152, mlp_width=4608, layers=1, heads=16, head_dim=72),
    mixture=MixtureConfig(mlp_width=4608, layers=3, components=1024, rank=64),
    window=7500,
    latent=512,
    codebook_size=1024,
)
TINY_TALKER = replace(
    RELEASED_TALKER,
    backbone=GemmaConfig(width=32, mlp_width=64, layers=2, heads=2, head_dim=16),
    speller=GemmaConfig(width=32, mlp_width=64, layers=1, heads=2, head_dim=16),
    mixture=MixtureConfig(mlp_width=64, layers=1, components=32, rank=4),
    window=12,
    latent=16,
    codebook_size=32,
    vocabulary=279,
    global_every=2,
)
