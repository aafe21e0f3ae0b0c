"""VoiceChat's config and list of tensors, and small random checkpoints of its perception and talker."""

import logging
import os
from types import SimpleNamespace

import numpy as np
import torch
from omegaconf import DictConfig
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.audio_utils import mel_filter_bank

from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.profiling.peers.references import lift, reference

NEMO = "vllm_omni.model_executor.models.nemotron_voicechat.nemo_vendored"
PERCEPTION, TALKER = "stt_model.perception.", "tts_model.tts_model."
LAYER_PATTERN = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"

# The tensors of nvidia/NVIDIA-NemotronLabs-VoiceChat-11B at 443794e, from the list of its names and shapes in
# jbg/eredu (voicechat/checkpoint.rs). A line that ends in a dot is the prefix of those below it. {a,b} stands for each
# of these, {24} for each of 0 to 23, and {M} for each of the thinker's layers of that kind.
_RELEASED_TENSORS = """
stt_model.
{embed_tokens,function_head,lm_head}.weight 131072 4480
llm.{layers.{56}.norm,norm_f}.weight 4480
rnnt_decoder.prediction.dec_rnn.lstm.bias_{hh,ih}_l{2} 2560
rnnt_decoder.prediction.dec_rnn.lstm.weight_{hh,ih}_l{2} 2560 640
rnnt_decoder.prediction.embed.weight 1025 640
rnnt_joint.{enc,pred}.bias 640
rnnt_joint.enc.weight 640 1024
rnnt_joint.pred.weight 640 640
rnnt_joint.joint_net.2.bias 1025
rnnt_joint.joint_net.2.weight 1025 640
stt_model.llm.layers.{M}.mixer.
{A_log,D,dt_bias} 128
conv1d.bias 12288
conv1d.weight 12288 1 4
in_proj.weight 22656 4480
norm.weight 10240
out_proj.weight 4480 10240
stt_model.llm.layers.{-}.mixer.
up_proj.weight 15680 4480
down_proj.weight 4480 15680
stt_model.llm.layers.{*}.mixer.
q_proj.weight 5120 4480
{k,v}_proj.weight 1024 4480
o_proj.weight 4480 5120
stt_model.perception.
preprocessor.featurizer.fb 1 128 257
preprocessor.featurizer.window 400
encoder.pre_encode.conv.{0,2,3,5,6}.bias 256
encoder.pre_encode.conv.{0,2,5}.weight 256 1 3 3
encoder.pre_encode.conv.{3,6}.weight 256 256 1 1
encoder.pre_encode.out.bias 1024
encoder.pre_encode.out.weight 1024 4352
proj.bias 4480
proj.weight 4480 1024
stt_model.perception.encoder.layers.{24}.
{conv.batch_norm,norm_{conv,feed_forward1,feed_forward2,out,self_att}}.{bias,weight} 1024
conv.depthwise_conv.weight 1024 1 9
conv.pointwise_conv1.weight 2048 1024 1
conv.pointwise_conv2.weight 1024 1024 1
feed_forward{1,2}.linear1.weight 4096 1024
feed_forward{1,2}.linear2.weight 1024 4096
self_attn.linear_{k,out,pos,q,v}.weight 1024 1024
self_attn.pos_bias_{u,v} 8 128
tts_model.
_control_codes 3
audio_prompt_latents.Aria 1 37 1152
codec_silence_tokens 31
tts_model.audio_codec.
prvq._variance_list.{31}.variance
prvq.mus_list.{31} 1024 512
decoder.layers.12.weight 18 384 1
encoder.layers.0.weight 384 18 1
{decoder.layers.0,encoder.layers.12}.weight 512 1536 9
{decoder.layers.4,encoder.layers.8}.weight 1536 768 7
{decoder.layers.8,encoder.layers.4}.weight 768 384 7
tts_model.tts_model.
audio_prompt_projection_W 1152 1152
{backbone.norm.weight,bos_emb,null_emb} 1152
embed_code.weight 1152 512
rvq_embs 31 1024 512
backbone.layers.{28}.{input,post_attention,post_feedforward,pre_feedforward}_layernorm.weight 1152
backbone.layers.{28}.self_attn.{k,q}_norm.weight 72
{backbone.layers.{28},embed_subword.backbone.encoder.layers.0}.self_attn.{k,o,q,v}_proj.weight 1152 1152
tts_model.tts_model.{backbone.layers.{28},embed_subword.backbone.encoder.layers.0,mog_head.mlp_stack.{3}}.mlp.
{gate,up}_proj.weight 4608 1152
down_proj.weight 1152 4608
tts_model.tts_model.embed_subword.
backbone.encoder.{layers.0.{post,pre}_{feedforward,self_attn}_layernorm,norm}.weight 1152
{bos_eos_emb,subword_flag_emb}.pad_tensor
bos_eos_emb.special_emb.weight 3 1152
bos_eos_emb.special_flags 131072
embed_tokens.weight 257 1152
proj_embedding.weight 1152 1152
subword_flag_emb.cont_emb.weight 2 1152
subword_flag_emb.is_continuation 131073
tts_model.tts_model.gated_fusion_audio_text.
{audio_proj.bias,text_proj.bias,final_norm.weight,gate} 1152
{audio,text}_proj.weight 1152 1152
residual_scale
tts_model.tts_model.mog_head.
low_mat 1024 512 64
mlp_stack.{{3}.{post,pre}_norm,3}.weight 1152
proj_else.weight 512 1152
proj_logits.weight 1024 1152
proj_logs.weight 1 1152
proj_mus.weight 65536 1152
""" + "".join(
    f"""tts_model.audio_codec.{{decoder.layers.{{{decoder}}},encoder.layers.{{{encoder}}}}}.
{{dwconv.bias,norm.bias,norm.weight,pwconv2.bias}} {width}
dwconv.weight {width} 1 7
pwconv1.bias {4 * width}
pwconv1.weight {4 * width} {width} 1
pwconv2.weight {width} {4 * width} 1
"""
    for width, decoder, encoder in ((384, "9,10,11", "1,2,3"), (768, "5,6,7", "5,6,7"), (1536, "1,2,3", "9,10,11"))
)


def _expand(pattern):
    before, brace, rest = pattern.rpartition("{")
    if not brace:
        return {pattern}
    choices, _, after = rest.partition("}")
    if choices in set(LAYER_PATTERN):
        choices = [index for index, kind in enumerate(LAYER_PATTERN) if kind == choices]
    else:
        choices = range(int(choices)) if choices.isdecimal() else choices.split(",")
    return {name for choice in choices for name in _expand(f"{before}{choice}{after}")}


def released_shapes():
    shapes = {}
    for pattern, *shape in map(str.split, _RELEASED_TENSORS.strip().splitlines()):
        if pattern.endswith("."):
            prefix = pattern
        else:
            shapes |= {name: [int(size) for size in shape] for name in _expand(prefix + pattern)}
    return dict(sorted(shapes.items()))


def released_config():
    """The settings of the checkpoint's config.json that bear on inference, the RNN-T head aside."""
    base, asr = "nvidia/NVIDIA-Nemotron-Nano-9B-v2", "nemo.collections.asr.modules"
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<SPECIAL_12>"}
    mel = {"_target_": f"{asr}.AudioToMelSpectrogramPreprocessor", "sample_rate": 16000, "features": 128, "n_fft": 512}
    mel |= {"window": "hann", "window_size": 0.025, "window_stride": 0.01, "log": True, "normalize": "NA"}
    mel |= {"dither": 1e-5, "frame_splicing": 1, "pad_to": 0, "pad_value": 0.0}
    encoder = {"_target_": f"{asr}.ConformerEncoder", "feat_in": 128, "feat_out": -1, "d_model": 1024, "n_layers": 24}
    encoder |= {"n_heads": 8, "ff_expansion_factor": 4, "use_bias": False, "xscaling": False, "untie_biases": True}
    encoder |= {"self_attention_model": "rel_pos", "att_context_size": [70, 0], "att_context_style": "chunked_limited"}
    encoder |= {"conv_kernel_size": 9, "conv_context_size": "causal", "conv_norm_type": "layer_norm"}
    encoder |= {"subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 256}
    encoder |= {"causal_downsampling": True, "reduction": None, "pos_emb_max_len": 5000}
    adapter = {"_target_": "nemo.collections.speechlm2.modules.perception.IdentityConnector", "d_model": 1024}
    stt = tokens | {"pretrained_llm": base, "use_function_head": True, "override_tokens": dict(tokens)}
    stt |= {"predict_user_text": False, "use_separate_asr_head": False, "text_embedding_weight": 1.0}
    stt |= {"duplex_function_channel_weight": 2.0, "duplex_text_channel_weight": 1.0, "duplex_user_channel_weight": 1.0}
    stt["perception"] = {"preprocessor": mel, "encoder": encoder, "modality_adapter": adapter, "output_dim": 4480}

    gemma = {"hidden_size": 1152, "intermediate_size": 4608, "head_dim": 72, "attention_dropout": 0.1}
    gemma |= {"num_attention_heads": 16, "num_key_value_heads": 16, "use_cache": False}
    speller = {"encoder": gemma | {"num_hidden_layers": 1}, "is_encoder_decoder": False}
    head = {"intermediate_size": 4608, "num_layers": 3, "num_predictions": 1024, "low_rank": 64}
    codes = {"latent_size": 512, "codebook_size": 1024, "num_quantizers": 31}
    tts = codes | {"backbone_type": "gemma3_text", "context_hidden_size": None, "exponent": 3.0}
    tts["backbone_config"] = gemma | {"num_hidden_layers": 28, "sliding_window": 7500}
    tts["cas_config"] = {"backbone_type": "t5gemma", "backbone_config": speller, "pretrained_tokenizer_name": base}
    tts["mog_head_config"] = head | {"min_log_std": -4.0, "eps": 1e-6}
    tts |= {"disable_eos_prediction": True, "random_target_masking": False, "use_audio_prompt_frozen_projection": True}
    tts |= {"use_bos_eos_emb": True, "use_subword_flag_emb": True, "use_gated_fusion_for_text_audio": True}
    codec = codes | {"base_hidden_size": 384, "channel_mult": [1, 2, 4], "rates": [7, 7, 9], "num_blocks": 3}
    codec |= {"kernel_size": 7, "groups": 1, "n_fft": 16, "hop_length": 4, "wav_to_token_ratio": 1764}
    speech = tokens | {"tts_config": tts, "codec_config": codec, "pretrained_lm_name": base, "use_system_prompt": False}
    speech |= {"inference_guidance_enabled": True, "inference_guidance_scale": 0.2, "inference_top_p_or_k": 0.95}
    speech |= {"inference_noise_scale": 0.001, "inference_force_speech_silence_on_eos": True}

    rates = {"source_sample_rate": 16000, "target_sample_rate": 22050}
    spoken = rates | {"source_sample_rate": 22050, "frame_length": 0.08, "audio_prompt_duration": 3.0}
    parts = {"stt": {"model": stt, "data": rates}, "speech_generation": {"model": speech, "data": spoken}}
    return {"data": rates | {"frame_length": 0.08}, "model": parts | {"inference_speaker_name": "Aria"}}


def small_config():
    """For a thinker of width 48. The conformer keeps its real window, and the talker has one global layer."""
    config = released_config()
    perception, speech = config["model"]["stt"]["model"]["perception"], config["model"]["speech_generation"]["model"]
    perception["encoder"] |= {"d_model": 40, "n_layers": 2, "n_heads": 2, "subsampling_conv_channels": 8}
    perception["modality_adapter"]["d_model"], perception["output_dim"] = 40, 48
    tts, codes = speech["tts_config"], {"latent_size": 16, "codebook_size": 32}
    gemma = {"hidden_size": 40, "intermediate_size": 56, "head_dim": 24}
    gemma |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    tts |= codes
    tts["backbone_config"] |= gemma | {"num_hidden_layers": 7, "sliding_window": 44}
    tts["cas_config"]["backbone_config"]["encoder"] |= gemma | {"vocab_size": 8}  # of a table that NeMo throws away
    tts["backbone_config"]["vocab_size"] = 8
    tts["mog_head_config"] |= {"intermediate_size": 56, "num_layers": 2, "num_predictions": 24, "low_rank": 4}
    tts["mog_head_config"]["min_log_std"] = -0.2  # so that it is often reached
    speech["codec_config"] |= codes | {"base_hidden_size": 8}
    return config


def transcript_config(pieces, width, encoder_width):
    """The `_rnnt_merge_info` of config.json."""
    predictor = {"pred_hidden": width, "pred_rnn_layers": 2, "dropout": 0.2}
    joint = {"joint_hidden": width, "pred_hidden": width, "encoder_hidden": encoder_width, "activation": "relu"}
    vocabulary = ["<unk>", *("\u2581" * (number % 2) + f"w{number}" for number in range(1, pieces))]
    return {
        "decoder_config": {"vocab_size": pieces, "blank_as_pad": True, "prednet": predictor},
        "joint_config": {"num_classes": pieces, "vocabulary": vocabulary, "jointnet": joint | {"dropout": 0.2}},
    }


def nemo_transcript_head(config):
    """NeMo's predictor and joint, with random weights, and its greedy decoder over them."""

    class Decoder(torch.nn.Module):
        def __init__(self, vocab_size, blank_idx, blank_as_pad):
            super().__init__()
            self.vocab_size, self.blank_idx, self.blank_as_pad = vocab_size, blank_idx, blank_as_pad

    class Joint(torch.nn.Module):
        def joint(self, f, g):
            return self.joint_after_projection(self.project_encoder(f), self.project_prednet(g))

    rnn = lift("nemo.collections.common.parts.rnn", "rnn", "LSTMDropout", "label_collate", np=np)
    bases = SimpleNamespace(AbstractRNNTDecoder=Decoder, AbstractRNNTJoint=Joint)
    known = {"typecheck": lambda: lambda method: method, "rnnt_abstract": bases, "rnn": rnn, "logging": logging}
    theirs = lift("nemo.collections.asr.modules.rnnt", "RNNTDecoder", "RNNTJoint", **known)
    parts = {
        "rnnt_decoder": theirs.RNNTDecoder(**config["decoder_config"]),
        "rnnt_joint": theirs.RNNTJoint(**config["joint_config"]),
    }
    head, generator = torch.nn.ModuleDict(parts).eval(), torch.Generator().manual_seed(0)
    tensors = {name: tensor * 3 for name, tensor in _randomised(head, "", generator).items()}
    tensors["rnnt_decoder.prediction.embed.weight"] *= 10
    head.load_state_dict(tensors)
    for part in parts.values():
        part.is_adapter_available = bool

    def hypothesis(**fields):
        return SimpleNamespace(**fields)

    known |= {
        "Typing": object,
        "label_collate": rnn.label_collate,
        "rnnt_utils": SimpleNamespace(Hypothesis=hypothesis),
    }
    module = "nemo.collections.asr.parts.submodules.rnnt_greedy_decoding"
    greedy = lift(module, "_GreedyRNNTInfer", "GreedyRNNTInfer", **known).GreedyRNNTInfer
    greedy._init_confidence_method = lambda *_: None
    return head, greedy(*parts.values(), config["joint_config"]["num_classes"], max_symbols_per_step=10)


def small_tokenizer(words=()):
    """The release's first 23 special tokens and one token for each byte, which make 279; then `words`."""
    specials = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{index}>" for index in range(3, 23))]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def nemo_perception(config):
    def banks(n_freqs, f_min, f_max, n_mels, sample_rate, norm, mel_scale):
        return torch.from_numpy(mel_filter_bank(n_freqs, n_mels, f_min, f_max, sample_rate, norm, mel_scale))

    module = reference(f"{NEMO}.perception")
    reference(
        f"{NEMO}.asr.features", {"torchaudio": SimpleNamespace(functional=SimpleNamespace(melscale_fbanks=banks))}
    )
    return module.AudioPerceptionModule(DictConfig(config["model"]["stt"]["model"]["perception"])).eval()


def nemo_tokenizer(tokenizer):
    """As much of NeMo's tokenizer as its talker reads. Its end of a turn is id 12, as in the release's flags."""
    vocab = tokenizer.get_vocab()
    return SimpleNamespace(
        tokenizer=SimpleNamespace(vocab=vocab, get_vocab=tokenizer.get_vocab),
        vocab=vocab,
        vocab_size=len(vocab),
        ids_to_tokens=tokenizer.id_to_token,
        bos_token=tokenizer.id_to_token(1),
        eos_token=tokenizer.id_to_token(12),
    )


def nemo_talker(config, tokenizer):
    tts = DictConfig(config["model"]["speech_generation"]["model"]["tts_config"])
    talker = reference(f"{NEMO}.ear_tts_model").RVQEARTTSModel(tts, nemo_tokenizer(tokenizer)).eval()
    talker.set_rvq_embs(torch.zeros(tts.num_quantizers, tts.codebook_size, tts.latent_size))
    return talker


def _randomised(module, prefix, generator):
    tensors = {}
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if "featurizer" in name:  # they must stay positive
                tensor = tensor * (1 + noise / 20)
            elif name == "rvq_embs":  # each codebook is finer than the one before it
                tensor = noise * 0.9 ** torch.arange(len(noise))[:, None, None] / 2
            elif tensor.dim() > 1:
                tensor = noise * tensor[0].numel() ** -0.5
            else:
                tensor = tensor + noise / 3 if "norm" in name else noise / 3
        tensors[prefix + name] = tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def small_tensors(tokenizer):
    config, generator = small_config(), torch.Generator().manual_seed(0)
    with torch.random.fork_rng():
        tensors = _randomised(nemo_perception(config), PERCEPTION, generator)
        tensors |= _randomised(nemo_talker(config, tokenizer), TALKER, generator)
    books, size, _ = tensors[f"{TALKER}rvq_embs"].shape
    tensors[f"{TALKER}embed_code.weight"] *= 8  # so that the frame before counts, after its division by 31
    tensors[f"{TALKER}mog_head.proj_logs.weight"] /= 4  # its exponential sets the size of a latent
    for name in "qk":  # so that scores reach the soft cap
        tensors[f"{TALKER}embed_subword.backbone.encoder.layers.0.self_attn.{name}_proj.weight"] *= 6
    voice = torch.randn(1, 37, len(tensors[f"{TALKER}bos_emb"]), generator=generator) * 8
    return tensors | {
        "tts_model.audio_prompt_latents.Aria": voice,
        "tts_model.codec_silence_tokens": torch.randint(size, (books,), generator=generator),
        "tts_model._control_codes": torch.tensor([size + 2, size + 1, size]),
    }


def parity_checkpoint(folder, tokenizer):
    """The config, weights file and tokenizer of PARITY_WEIGHTS; without it, of a small checkpoint in `folder`."""
    if not (source := os.environ.get("PARITY_WEIGHTS")):
        save_file(small_tensors(tokenizer), folder / "model.safetensors")
        return small_config(), folder / "model.safetensors", tokenizer
    checkpoint = Checkpoint(source)
    config = checkpoint.json("config.json")
    base = config["model"]["stt"]["model"]["pretrained_llm"]
    path = checkpoint.find("tokenizer.json") or Checkpoint(base).file("tokenizer.json")
    return config, checkpoint.file("model.safetensors"), Tokenizer.from_file(str(path))
