"""Small Moshi and PersonaPlex checkpoints in the real layout, from the moshi package's own modules."""

import io
import re
import tarfile
from pathlib import Path

import sentencepiece
import torch
from mimi_files import write_mimi
from safetensors.torch import load_file, save_file

from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.profiling.peers.moshi_peer import moshi
from antiphon.profiling.peers.references import reference

SMALL = {"dim": 256, "num_heads": 2, "num_layers": 2, "hidden_scale": 0.75}
SMALL |= {"depformer_dim": 128, "depformer_num_heads": 2, "depformer_num_layers": 2, "depformer_dim_feedforward": 96}
WORDS = "You are a wise and friendly teacher . <system> naïve questions provide clear engaging advice quickly"
TIMELINE = "sglang_omni.models.personaplex.timeline"


def build_lm(device="cpu", **changes):
    return moshi().loaders.get_moshi_lm(None, device=device, dtype=torch.float32, lm_kwargs_overrides=changes)


def on_disk(state):
    """The package splits attention by depth step as it loads, and the files have the steps stacked."""
    stacks = {}
    for name, tensor in state.items():
        name = re.sub(r"out_projs\.\d+\.", "out_proj.", re.sub(r"in_projs\.\d+\.weight", "in_proj_weight", name))
        stacks.setdefault(name, []).append(tensor)
    return {name: torch.cat(parts) for name, parts in stacks.items()}


def write_checkpoint(folder, personaplex=False):
    folder, generator = Path(write_mimi(folder)), torch.Generator().manual_seed(0)
    tensors = on_disk(build_lm("meta", **SMALL, dep_q=16 if personaplex else 8).state_dict())
    for name, tensor in tensors.items():
        noise = torch.randn(tensor.shape, generator=generator)
        scale = 0.2 if "alpha" in name or "emb" in name else tensor.shape[-1] ** -0.5
        tensors[name] = (noise * scale + ("alpha" in name)).bfloat16()
    tensors["text_linear.weight"][300:] *= 0.1  # so that it mostly writes pieces that the tokenizer has
    save_file(tensors, folder / "model.safetensors")
    words = WORDS.split()
    with open(folder / "tokenizer_spm_32k_3.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(" ".join(words[index:] + words[:index]) for index in range(len(words))),
            model_writer=file,
            model_type="bpe",
            vocab_size=330,
            pad_id=3,
            byte_fallback=True,
            minloglevel=2,
        )
    if personaplex:
        lm = their_lm(folder)
        write_archive(folder, {f"voices/{name}.pt": saved_voice(lm, voice_codes(name)) for name in ("NATF2", "VARM0")})
    return folder


def their_lm(source, **changes):
    """With the 8 depth steps that its generator can run."""
    tensors = load_file(Checkpoint(str(source)).file("model.safetensors"))
    lm = build_lm("meta", **SMALL if tensors["out_norm.alpha"].numel() == SMALL["dim"] else {}, **changes)
    wanted = on_disk(lm.state_dict())
    lm.load_state_dict({name: tensors[name][: len(wanted[name])].float() for name in wanted}, assign=True)
    return lm.requires_grad_(False)


def voice_codes(name):
    return torch.randint(2048, (9 + ord(name[0]) % 5, 8), generator=torch.Generator().manual_seed(ord(name[0])))


def their_timeline(persona, user, codes):
    timeline = reference(TIMELINE)
    frames = timeline.build_prompt_frames(voice_frames=len(codes), text_prompt_ids=persona, voice_codes=codes)
    return timeline.build_timeline(frames, user)


def embed(lm, row):
    return lm.text_emb(row[..., 0]) + sum(table(row[..., 1 + index]) for index, table in enumerate(lm.emb))


def saved_voice(lm, codes):
    """What NVIDIA's generator holds after these frames of a voice."""
    rows, ring = their_timeline([], torch.zeros(0, 8, dtype=torch.int64), codes).prefill_tokens, torch.zeros(1, 17, 4)
    for position in range(len(codes) - 3, len(codes) + 1):
        ring[0, :, position % 4] = rows[position]
    file = io.BytesIO()
    torch.save({"embeddings": embed(lm, rows[: len(codes) - 1])[:, None, None], "cache": ring.long()}, file)
    return file.getvalue()


def write_archive(folder, files):
    with tarfile.open(folder / "voices.tgz", "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
