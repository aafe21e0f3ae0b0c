"""Random checkpoints of the codecs of EasyMagpie and VoiceChat in their real layouts, and NVIDIA's decoders of them."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from antiphon.model_defs.easymagpie.codec import CodecConfig
from antiphon.profiling.peers import codecs_peer
from antiphon.profiling.peers.references import reference

VOICECHAT_CODEC = "tts_model.audio_codec."

_SMALL_MAGPIE = CodecConfig(20, 28, 2, (2,), (20,), (9, 7, 7), (10, 5, 5), kernel_size=3, resblock_kernel_size=5)
_THEIR_SNAKE, _CONVERTED_SNAKE = "activation.activation.snake_act.alpha", "activation.alpha"


def write_magpie_codec(folder, full_size=False):
    c, generator = CodecConfig() if full_size else _SMALL_MAGPIE, torch.Generator().manual_seed(0)
    with torch.random.fork_rng([]):
        decoder = codecs_peer.build_magpie(c).requires_grad_(False)
    for name, parameter in decoder.named_parameters():
        parameter.normal_(generator=generator)
        if name.endswith("original0"):  # a row's length. The last keeps most samples short of the clamp
            parameter.mul_(0.1).add_(1).mul_(0.2 if "post_conv" in name else 0.5 if "skip_conv" in name else 1)
        elif name.endswith("alpha"):
            parameter.mul_(0.3).exp_()
        elif name.endswith("bias"):
            parameter.mul_(0.1)
    codecs_peer.fold_weight_norm(decoder)
    tensors = {
        "audio_decoder." + name.replace(_THEIR_SNAKE, _CONVERTED_SNAKE): tensor.contiguous()
        for name, tensor in decoder.state_dict().items()
    }
    config = asdict(c) | {"model_type": "easymagpie_codec", "activation": "half_snake", "frame_stacking_factor": 2}
    (native := folder / "codec_native").mkdir(parents=True, exist_ok=True)
    (native / "config.json").write_text(json.dumps(config | {"input_dim": 40, "codebook_size": 1024}))
    save_file(tensors, native / "model.safetensors")


def their_magpie_decoder(folder):
    """From codes [T, 8] to samples, all at once."""
    c = CodecConfig.from_json(json.loads((folder / "codec_native/config.json").read_text()))
    with torch.random.fork_rng([]):
        decoder = codecs_peer.build_magpie(c)
    codecs_peer.fold_weight_norm(decoder)
    decoder.load_state_dict(
        {
            name.removeprefix("audio_decoder.").replace(_CONVERTED_SNAKE, _THEIR_SNAKE): tensor
            for name, tensor in load_file(folder / "codec_native/model.safetensors").items()
        }
    )
    decode = codecs_peer.magpie_decoder(c, decoder)
    return lambda codes: decode(torch.as_tensor(codes)[None])[0]


def their_voicechat_codec(config):
    """Built from the config by NVIDIA's own reading of it."""
    sizes = SimpleNamespace(**config["model"]["speech_generation"]["model"]["codec_config"])
    with torch.random.fork_rng([]):
        return reference(codecs_peer.VOICECHAT).RVQVAEModel(sizes).eval()


def voicechat_codec_tensors(config):
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in their_voicechat_codec(config).state_dict().items()}
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if "mus_list" in name:
            noise *= 0.2
        elif len(shape) > 1:  # only a transposed convolution has several taps and several channels on its second axis
            noise *= (shape[0] if min(shape[1:]) > 1 else shape[1:].numel()) ** -0.5 * (0.5 if "pwconv2" in name else 1)
        else:
            noise = noise * 0.2 + name.endswith("norm.weight")
        tensors[VOICECHAT_CODEC + name] = noise
    return tensors


def loaded_voicechat_codec(config, tensors):
    with torch.device("meta"):
        codec = their_voicechat_codec(config)
    own = {name: tensors[VOICECHAT_CODEC + name].float() for name in codec.state_dict()}
    codec.load_state_dict(own, assign=True)
    return codec


def their_voicechat_decoder(config, tensors):
    """From codes [T, 31] to samples, frame by frame through a new cache."""
    codec = loaded_voicechat_codec(config, tensors)

    def decode(codes):
        step = codecs_peer.voicechat_decoder(codec)
        return torch.cat([step(frame[None, None])[0] for frame in torch.as_tensor(codes)])

    return decode
