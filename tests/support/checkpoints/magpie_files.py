"""Small EasyMagpie checkpoints, laid out as NVIDIA's converter writes them."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import torch
from codec_files import write_magpie_codec
from nemotron_files import backbone_config, backbone_shapes, noise_like
from safetensors.torch import save_file

from antiphon.model_defs.text.tokenizer import byte_tokenizer
from antiphon.profiling.peers.references import reference

SERVED = {"audio_embedding_dim": 48, "local_transformer_hidden_dim": 48, "phoneme_stacking_factor": 1}
SERVED |= {"streaming_phonemes_delay": 3, "streaming_speech_delay": 5}
# Everything that the served model leaves out.
OTHER = {"audio_embedding_dim": 20, "local_transformer_hidden_dim": 32, "phoneme_stacking_factor": 2}
OTHER |= {"streaming_phonemes_delay": 0, "streaming_speech_delay": 1, "num_task_embeddings": 2}
OTHER |= {"phoneme_confidence_unk_threshold": 0.2}


def their_local_transformer(config):
    stand_ins = {"nemo.utils": SimpleNamespace(logging=logging)}
    width = config["local_transformer_hidden_dim"]
    return reference("nemo.collections.tts.modules.transformer_2501", stand_ins).Transformer(
        n_layers=config["local_transformer_n_layers"],
        d_model=width,
        d_ffn=4 * width,
        sa_n_heads=config["local_transformer_n_heads"],
        kernel_size=1,
        is_causal=True,
        max_length_causal_mask=18,
        use_learnable_pos_emb=True,
    )


def write_checkpoint(folder, variant=SERVED):
    folder = Path(folder)
    config = backbone_config("MEM*E", "silu") | variant | {"vocab_size": 2, "text_vocab_size": 260, "text_eos_id": 257}
    config |= {"phoneme_vocab_size": 13, "local_transformer_n_layers": 2, "local_transformer_n_heads": 2}
    codes, local, stack = (
        config["audio_embedding_dim"],
        config["local_transformer_hidden_dim"],
        variant["phoneme_stacking_factor"],
    )
    shapes = backbone_shapes(config, "decoder.") | {
        "decoder.embeddings.weight": (2, 48),
        "text_embedding.weight": (260, 48),
    }
    layers = their_local_transformer(config).state_dict()
    shapes |= {f"local_transformer.{name}": t.shape for name, t in layers.items() if not name.endswith("causal_mask")}
    shapes |= {f"audio_embeddings.{n}.weight": (1032, codes) for n in range(16)}
    shapes |= {f"phoneme_embeddings.{n}.weight": (13, 48) for n in range(stack)}
    linears = {f"local_transformer_out_projections.{n}": (1032, codes) for n in range(16)}
    linears["phoneme_final_proj"] = (13 * stack, 48)
    if variant is OTHER:
        shapes["task_embedding.weight"] = (2, 48)
        linears |= {"audio_in_projection": (48, codes), "local_transformer_in_projection": (local, 48)}
        linears["local_transformer_audio_out_projection"] = (codes, local)
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    write_magpie_codec(folder)
    save_file(noise_like(shapes), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer([]).save(str(folder / "tokenizer.json"))
    (folder / "speaker_embeddings").mkdir()
    voices = noise_like({"eng embed": (9, 48), "bare embed": (21, 48)})
    torch.save({"speaker_encoding": voices["eng embed"], "num_frames": 9}, folder / "speaker_embeddings" / "eng.pt")
    torch.save(voices["bare embed"], folder / "speaker_embeddings" / "bare.pt")
    return folder
