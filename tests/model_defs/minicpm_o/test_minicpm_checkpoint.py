"""MiniCPM-o's loader: the real list of tensors, the real tokenizer, and checkpoints that are wrong."""

import json
import shutil
from functools import partial

import pytest
import torch
from harness import assert_same, load, picture, run
from minicpm_files import write_checkpoint, write_shards

import antiphon
from antiphon.kernels.duplex_policy import Trait
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.minicpm_o.config import RELEASED, Config
from antiphon.model_defs.minicpm_o.ear import Ear
from antiphon.model_defs.minicpm_o.model import UNUSED
from antiphon.model_defs.minicpm_o.talker import Talker
from antiphon.model_defs.minicpm_o.thinker import Thinker
from antiphon.model_defs.minicpm_o.vision import Vision
from antiphon.model_defs.minicpm_o.vocabulary import Vocabulary
from antiphon.profiling.peers.references import reference
from antiphon.profiling.peers.vllm_omni_peer import PACKAGE

# The tensors of openbmb/MiniCPM-o-4_5, from the list of its names and shapes in ModelCloud/GPTQModel
# (checkpoint-4_5-checkpoint-layout.json). {a,b} stands for each of these, and {24} for each of 0 to 23.
RELEASED_TENSORS = """
apm.conv1.weight 1024 80 3
apm.conv2.weight 1024 1024 3
apm.{conv1.bias,conv2.bias,layer_norm.bias,layer_norm.weight} 1024
apm.embed_positions.weight 1500 1024
apm.layers.{24}.fc1.bias 4096
apm.layers.{24}.fc1.weight 4096 1024
apm.layers.{24}.fc2.weight 1024 4096
apm.layers.{24}.{fc2,self_attn.out_proj,self_attn.q_proj,self_attn.v_proj}.bias 1024
apm.layers.{24}.{final,self_attn}_layer_norm.{bias,weight} 1024
apm.layers.{24}.self_attn.{k,out,q,v}_proj.weight 1024 1024
audio_projection_layer.{linear1,linear2}.bias 4096
audio_projection_layer.linear1.weight 4096 1024
audio_projection_layer.linear2.weight 4096 4096
llm.{lm_head,model.embed_tokens}.weight 151748 4096
llm.model.layers.{36}.{input,post_attention}_layernorm.weight 4096
llm.model.layers.{36}.mlp.down_proj.weight 4096 12288
llm.model.layers.{36}.mlp.{gate,up}_proj.weight 12288 4096
llm.model.layers.{36}.self_attn.{k,q}_norm.weight 128
llm.model.layers.{36}.self_attn.{k,v}_proj.weight 1024 4096
llm.model.layers.{36}.self_attn.{o,q}_proj.weight 4096 4096
llm.model.norm.weight 4096
tts.emb_code.0.weight 6562 768
tts.emb_text.weight 152064 768
tts.head_code.0.parametrizations.weight.original0 6562 1
tts.head_code.0.parametrizations.weight.original1 6562 768
tts.model.embed_tokens.weight 32000 768
tts.model.layers.{20}.{input,post_attention}_layernorm.weight 768
tts.model.layers.{20}.mlp.down_proj.weight 768 3072
tts.model.layers.{20}.mlp.{gate,up}_proj.weight 3072 768
tts.model.layers.{20}.self_attn.{k,o,q,v}_proj.weight 768 768
tts.model.norm.weight 768
tts.projector_{semantic,spk}.{linear1,linear2}.bias 768
tts.projector_{semantic,spk}.linear1.weight 768 4096
tts.projector_{semantic,spk}.linear2.weight 768 768
resampler.attn.in_proj_bias 12288
resampler.attn.in_proj_weight 12288 4096
resampler.{attn.out_proj.bias,ln_kv.bias,ln_kv.weight,ln_post.bias,ln_post.weight,ln_q.bias,ln_q.weight} 4096
resampler.{attn.out_proj.weight,proj} 4096 4096
resampler.kv_proj.weight 4096 1152
resampler.query 64 4096
vpm.{embeddings.patch_embedding.bias,post_layernorm.bias,post_layernorm.weight} 1152
vpm.embeddings.patch_embedding.weight 1152 3 14 14
vpm.embeddings.position_embedding.weight 4900 1152
vpm.encoder.layers.{27}.layer_norm{1,2}.{bias,weight} 1152
vpm.encoder.layers.{27}.mlp.fc1.bias 4304
vpm.encoder.layers.{27}.mlp.fc1.weight 4304 1152
vpm.encoder.layers.{27}.mlp.fc2.bias 1152
vpm.encoder.layers.{27}.mlp.fc2.weight 1152 4304
vpm.encoder.layers.{27}.self_attn.{k,out,q,v}_proj.bias 1152
vpm.encoder.layers.{27}.self_attn.{k,out,q,v}_proj.weight 1152 1152
"""


def expand(pattern):
    before, brace, rest = pattern.partition("{")
    if not brace:
        return [pattern]
    choices, _, after = rest.partition("}")
    choices = range(int(choices)) if choices.isdecimal() else choices.split(",")
    return [f"{before}{choice}{tail}" for choice in choices for tail in expand(after)]


def released_shapes():
    rows = (line.split() for line in RELEASED_TENSORS.strip().splitlines())
    return {name: [int(size) for size in shape] for pattern, *shape in rows for name in expand(pattern)}


def build_on_meta(config):
    shapes, meta = released_shapes(), torch.device("meta")
    assert len(shapes) == 1414
    loaders = {name: partial(torch.empty, shape, dtype=torch.bfloat16, device=meta) for name, shape in shapes.items()}
    weights = Weights("the list", loaders, meta, Precision.BFLOAT16)
    setup = Setup(None, Precision.BFLOAT16, antiphon.Limits(), Memory(1, meta))
    ear, vision = Ear(config, weights, setup), Vision(config.vision, config.thinker.width, weights, setup)
    vocabulary = Vocabulary.generated(151_748, meta)
    thinker = Thinker(config.thinker, weights / "llm", vocabulary, ear.heard, setup, vision.seen)
    Talker(config, weights / "tts", thinker.hidden, setup)
    weights.finish(*UNUSED)
    assert len(weights._unused) == 5  # the talker's own text table, and its speaker projector


def test_the_full_size_model_takes_exactly_the_released_tensors():
    build_on_meta(RELEASED)


def test_the_real_config_builds_the_released_model(shared):
    config = Config.from_json(json.loads((shared / "models/configs/minicpm-o-4_5.config.json").read_bytes()))
    build_on_meta(config)
    assert config == RELEASED


@pytest.fixture(scope="module")
def real_tokenizer(shared, tmp_path_factory):
    """(ours, transformers'), from the public tokenizer files in ../shared."""
    from transformers import Qwen2Tokenizer

    source, folder = shared / "models" / "minicpm-o-4_5", tmp_path_factory.mktemp("tokenizer")
    theirs = Qwen2Tokenizer.from_pretrained(source)
    theirs.backend_tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    return Vocabulary.load(Checkpoint(str(folder)), 151_748, torch.device("cpu")), theirs


@pytest.mark.parametrize("voiced", [False, True])
@pytest.mark.parametrize("text", ["What is the capital of France?", "请用一句话介绍北京。", "two\n\nlines: 3.14 🎉"])
def test_the_prompt_is_vllm_omnis_on_the_real_tokenizer(real_tokenizer, voiced, text):
    ours, theirs = real_tokenizer
    before, after = reference(f"{PACKAGE}.duplex.policy").MiniCPMO45DuplexPolicy.session_context_texts(
        text, voiced, text
    )
    opening, closing = ours.system(text, voiced)
    assert (opening, closing + ours.user(text)) == (theirs.encode(before), theirs.encode(after))


def test_the_real_tokenizers_traits(real_tokenizer):
    ours, theirs = real_tokenizer
    assert (ours.unit, ours.unit_end, *ours.controls) == (
        151683,
        151684,
        151705,
        151706,
        151703,
        151717,
        151718,
        151721,
    )
    assert ours.picture_marks() == (151669, 151670)
    banned = (ours.lexicon.traits & int(Trait.BANNED)).nonzero()[:, 0].tolist()
    assert (len(banned), 198 in banned, banned[-2:]) == (6965 + 2, True, [151718, 151722])
    for text in ("The capital is Paris, naïvely.", "北京是中国的首都。龘𪚥", " 🎉 done"):
        assert ours.lexicon.characters[theirs.encode(text)].sum() == len(text)
    assert [ours.is_word(token) for token in theirs.encode("a   <|speak|>")] == [True, False, False]
    assert all(map(ours.is_text, ours.user("<|listen|><unit><|im_end|><think>")[3:-5]))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("minicpm"))


def tensors(change):
    def damage(folder):
        held = {name: get() for name, get in checkpoint_loaders(Checkpoint(str(folder))).items()}
        change(held)
        write_shards(folder, held)

    return damage


def settings(name, change):
    def damage(folder):
        held = json.loads((folder / name).read_text())
        change(held)
        (folder / name).write_text(json.dumps(held))

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (tensors(lambda t: t.pop("tts.model.layers.1.mlp.up_proj.weight")), "lacks .* tts.model.layers.1.mlp.up_proj"),
        (tensors(lambda t: t.update({"apm.extra": torch.zeros(1)})), "does not use: apm.extra"),
        (tensors(lambda t: t.update({"llm.model.norm.weight": torch.zeros(3)})), r"llm.model.norm.weight .* \[3\]"),
        (settings("config.json", lambda c: c.update(version="4.6")), "version is '4.6'"),
        (settings("config.json", lambda c: c.update(model_type="llama")), "not MiniCPM-o"),
        (settings("config.json", lambda c: c["tts_config"].update(num_vq=4)), "num_vq"),
        (settings("config.json", lambda c: c.pop("audio_config")), "config.json .* lacks 'audio_config'"),
        (settings("tokenizer_config.json", dict.clear), "lacks 'bad_token_ids'"),
        (settings("tokenizer.json", lambda t: t["added_tokens"].pop(-3)), "lacks <.tts_pad.>"),
        (settings("tokenizer.json", lambda t: t["added_tokens"].pop()), "lacks <image> or </image>"),
        (lambda folder: (folder / "assets" / "HT_ref_audio.wav").unlink(), "HT_ref_audio.wav"),
        (lambda folder: (folder / "model-00002-of-00002.safetensors").unlink(), "model-00002"),
        (lambda folder: (folder / "model-00001-of-00002.safetensors").write_text("cut"), "model-00001"),
    ],
)
def test_a_wrong_checkpoint_is_refused_by_name(original, tmp_path, damage, cause):
    damage(folder := shutil.copytree(original, tmp_path / "copy"))
    with pytest.raises((antiphon.WeightsError, antiphon.Unsupported), match=cause):
        load("minicpm-o", folder)


def test_the_checkpoints_code_never_runs_and_its_own_voice_is_the_default(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "copy")
    (folder / "modeling_minicpmo.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings("config.json", lambda c: c.update(auto_map={"AutoModel": "modeling_minicpmo.MiniCPMO"}))(folder)
    with load("minicpm-o", folder, precision=None, reply_tokens=5) as runtime:
        own, named = run(runtime, "Hi"), run(runtime, "Hi", voice=folder / "assets" / "HT_ref_audio.wav")
    assert len(own.audio)
    assert (own.audio == named.audio).all()
    assert not (tmp_path / "ran").exists()


def test_without_vision_its_tensors_are_not_read_and_pictures_are_refused_by_name(original, tmp_path):
    tensors(lambda t: t.update({"resampler.query": torch.zeros(1)}))(
        folder := shutil.copytree(original, tmp_path / "c")
    )
    with pytest.raises(antiphon.WeightsError, match=r"resampler\.query"):
        load("minicpm-o", folder)
    with load("minicpm-o", folder, options={"vision": False}) as runtime, runtime.open() as session:
        with pytest.raises(antiphon.Unsupported, match="minicpm-o takes no pictures"):
            session.show(picture())
        with pytest.raises(antiphon.Unsupported, match="pictures_per_second"):
            runtime.open(pictures_per_second=1)


def test_the_original_vocoder_is_taken_where_the_usual_file_holds_another(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "copy")
    usual = folder / "assets/token2wav/hift.pt"
    causal = {
        name: tensor[..., :5] if "conv_pre" in name and tensor.dim() == 3 else tensor
        for name, tensor in torch.load(usual).items()
    }
    usual.rename(usual.with_name("hift_original.pt"))
    torch.save(causal, usual)
    with load("minicpm-o", folder, reply_tokens=3) as moved, load("minicpm-o", original, reply_tokens=3) as plain:
        assert_same(run(moved, "Hi"), run(plain, "Hi"), tolerance=0)
