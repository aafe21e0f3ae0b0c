"""The Nemotron-H backbone against transformers, and its snapshots."""

import pytest
import torch
from nemotron_files import backbone_config, backbone_shapes, noise_like, their_backbone

import antiphon
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.nemotron import Nemotron, NemotronConfig
from antiphon.scheduler.pages import PageTable

CPU = torch.device("cpu")


@pytest.mark.parametrize(("pattern", "activation"), [("M-M*-MM-", "relu2"), ("MEMEM*E", "silu")])
def test_chunks_and_steps_in_a_batch_equal_transformers_on_each_whole_sequence(pattern, activation):
    config = backbone_config(pattern, activation)
    tensors, memory = noise_like(backbone_shapes(config, "")), Memory(2, CPU)
    weights = Weights("test", {name: tensor.detach for name, tensor in tensors.items()}, CPU, Precision.FLOAT32)
    setup = Setup(None, Precision.FLOAT32, antiphon.Limits(), memory)
    ours = Nemotron(NemotronConfig.from_json(config), weights, setup, "test", 200)
    weights.finish()
    memory.allocate_pages()
    for slot in (1, 2):
        PageTable(ours.kv.pool, slot, 13).grow(200)
    memory.follow({})

    generator, fed, got = torch.Generator().manual_seed(0), {1: [], 2: []}, {1: [], 2: []}
    waves = [{1: 150}, {2: 2, 1: 17}, {1: 1, 0: 1, 2: 1}, {2: 9}, *[{0: 1, 2: 1, 1: 1}] * 5]
    for counts in waves:
        x = torch.randn(sum(counts.values()), 48, generator=generator)
        sizes = tuple(counts.values())
        y = ours(x, ours.kv.append(torch.tensor(list(counts)), sizes))
        for slot, own, out in zip(counts, x.split(sizes), y.split(sizes), strict=True):
            fed.get(slot, []).append(own)
            got.get(slot, []).append(out)
    theirs = their_backbone(config, tensors, "")
    for slot in (1, 2):
        streamed, whole = torch.cat(got[slot]), theirs(torch.cat(fed[slot]))
        print(f"{pattern}: largest difference {(streamed - whole).abs().max():.1e}")
        torch.testing.assert_close(streamed, whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [{"mlp_bias": True}, {"n_group": 2}, {"mlp_hidden_act": "gelu"}, {"model_type": "llama"}, {"moe_latent_size": 8}],
)
def test_a_setting_that_is_not_implemented_is_named(change):
    with pytest.raises(antiphon.Unsupported, match=next(iter(change))):
        NemotronConfig.from_json(backbone_config("M*E", "silu") | change)
