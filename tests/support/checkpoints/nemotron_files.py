"""A small Nemotron-H, as transformers' model and as tensors in the layout of NVIDIA's files."""

import torch
from transformers import NemotronHConfig, NemotronHModel


def backbone_config(pattern, activation, width=48):
    sizes = {"hidden_size": width, "mamba_num_heads": 6, "mamba_head_dim": 12, "ssm_state_size": 10, "n_groups": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 56}
    sizes |= {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 14, "conv_kernel": 4}
    sizes |= {"moe_shared_expert_intermediate_size": 22, "routed_scaling_factor": 2.5, "layer_norm_epsilon": 1e-5}
    return sizes | {"model_type": "nemotron_h", "hybrid_override_pattern": pattern, "mlp_hidden_act": activation}


def noise_like(shapes, seed=0):
    """Norms' gains are near 1, and products keep their input's size."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            tensors[name] = 0.3 * noise + name.endswith(("weight", ".D")) - 2 * name.endswith("dt_bias")
        else:
            tensors[name] = noise if "embed" in name else noise * noise[0].numel() ** -0.5
    return tensors


def _build(config):
    with torch.device("meta"):
        return NemotronHModel(NemotronHConfig(**config | {"vocab_size": 3}, experts_implementation="eager"))


def backbone_shapes(config, prefix):
    """transformers stacks the experts, and the files have each by itself."""
    shapes = {}
    for name, tensor in _build(config).state_dict().items():
        if name.endswith(("experts.up_proj", "experts.down_proj")):
            stem, _, leaf = name.rpartition(".")
            shapes |= {f"{prefix}{stem}.{n}.{leaf}.weight": tensor.shape[1:] for n in range(len(tensor))}
        elif name != "embeddings.weight":
            shapes[prefix + name] = tensor.shape
    return shapes


def their_backbone(config, tensors, prefix):
    """From all of a sequence's inputs, [T, width], to its normed states."""
    model, state = _build(config), {"embeddings.weight": torch.zeros(3, config["hidden_size"])}
    for name, tensor in model.state_dict().items():
        stem, _, leaf = (prefix + name).rpartition(".")
        if name.endswith(("experts.up_proj", "experts.down_proj")):
            state[name] = torch.stack([tensors[f"{stem}.{n}.{leaf}.weight"] for n in range(len(tensor))]).float()
        elif name not in state:
            state[name] = tensors[prefix + name].float()
    model.load_state_dict(state, assign=True)
    return lambda x: model.eval()(inputs_embeds=x[None], use_cache=False).last_hidden_state[0].detach()
