"""A small MiniCPM-o checkpoint in the real layout, with seeded random weights that transformers' own modules name."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
from harness import sound
from safetensors.torch import save_file
from token2wav_files import write_token2wav_files
from torch import nn
from transformers import LlamaConfig, LlamaModel, Qwen3Config, Qwen3ForCausalLM, WhisperConfig
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from antiphon.model_defs.text.tokenizer import byte_tokenizer
from antiphon.profiling.peers.vllm_omni_peer import lifted

SPECIALS = "im_start im_end audio_start audio_end tts_bos listen speak turn_eos chunk_eos chunk_tts_eos tts_pad"
NEWLINE = 198  # banned, as in the real tokenizer


def sizes(width, mlp, layers, heads, kv_heads, positions):
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(
        zip(keys.split(), (width, mlp, layers, heads, kv_heads), strict=True), max_position_embeddings=positions
    )


def small_config(layers=2):
    ear = {"d_model": 24, "encoder_attention_heads": 3, "encoder_layers": 2, "encoder_ffn_dim": 40, "decoder_layers": 0}
    talker = sizes(32, 56, 3, 2, 2, 200) | {"num_audio_tokens": 6562, "num_text_tokens": 290, "audio_bos_token_id": 281}
    tower = {"hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 2}
    return sizes(48, 72, layers, 4, 2, 4096) | {
        "model_type": "minicpmo",
        "version": "4.5",
        "vocab_size": 271,
        "head_dim": 16,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "audio_pool_step": 5,
        "audio_chunk_length": 1,
        "audio_config": WhisperConfig(**ear).to_dict(),
        "tts_config": talker,
        "vision_config": tower | {"image_size": 980, "patch_size": 14, "layer_norm_eps": 1e-6},
        "slice_config": {"scale_resolution": 448},
        "drop_vision_last_layer": False,
        "query_num": 64,
    }


def projector(inputs, width):
    return nn.ModuleDict({"linear1": nn.Linear(inputs, width), "linear2": nn.Linear(width, width)})


def thinker_of(config):
    keys = [*sizes(*range(6)), "vocab_size", "head_dim", "rms_norm_eps", "rope_theta", "tie_word_embeddings"]
    return Qwen3ForCausalLM(Qwen3Config(**{key: config[key] for key in keys}))


def talker_of(config):
    c = config["tts_config"]
    width, codes = c["hidden_size"], c["num_audio_tokens"]
    parts = {
        "model": LlamaModel(LlamaConfig(**{key: c[key] for key in sizes(*range(6))})),
        "emb_text": nn.Embedding(c["num_text_tokens"], width),
        "emb_code": nn.ModuleList([nn.Embedding(codes, width)]),
        "head_code": nn.ModuleList([nn.utils.parametrizations.weight_norm(nn.Linear(width, codes, bias=False))]),
        "projector_semantic": projector(config["hidden_size"], width),
        "projector_spk": projector(config["hidden_size"], width),
    }
    return nn.ModuleDict(parts)


def tower_of(config):
    return Idefics2VisionTransformer(Idefics2VisionConfig(**config["vision_config"]))


def resampler_of(config):
    """vllm-omni's, on torch's own attention."""
    codes = [f"get_{name}" for name in ("2d_sincos_pos_embed", "2d_sincos_pos_embed_from_grid")]
    known = {
        "np": np,
        "partial": partial,
        "MultiheadAttention": nn.MultiheadAttention,
        "is_deepspeed_zero3_enabled": bool,
    }
    theirs = lifted("minicpmo_4_5_omni_llm", "Resampler", *codes, "get_1d_sincos_pos_embed_from_grid_new", **known)
    width = config["hidden_size"]
    return theirs.Resampler(config["query_num"], width, max(1, width // 128), config["vision_config"]["hidden_size"])


def modules_of(config):
    ear = WhisperConfig(**config["audio_config"])
    parts = {"apm": WhisperEncoder(ear), "audio_projection_layer": projector(ear.d_model, config["hidden_size"])}
    parts |= {"vpm": tower_of(config), "resampler": resampler_of(config)}
    return nn.ModuleDict(parts | {"llm": thinker_of(config), "tts": talker_of(config)})


def write_checkpoint(folder, layers=2):
    folder, config, generator = Path(folder), small_config(layers), torch.Generator().manual_seed(0)
    write_token2wav_files(folder)
    soundfile.write(folder / "assets" / "HT_ref_audio.wav", sound(1.77, seed=5), 16_000, "FLOAT")
    tokenizer = byte_tokenizer(["<unit>", "</unit>", *(f"<|{name}|>" for name in SPECIALS.split())])
    tokenizer.add_special_tokens(["<image>", "</image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bad_token_ids": [7, NEWLINE]}))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, tensor in modules_of(config).state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() == 1:
            noise = 0.2 * noise + name.endswith("weight")
        elif "emb" not in name:
            noise *= tensor[0].numel() ** -0.5
        tensors[name] = noise.bfloat16()
    write_shards(folder, tensors)
    return folder


def write_shards(folder, tensors):
    places = {name: f"model-0000{1 + name.startswith('tts')}-of-00002.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
