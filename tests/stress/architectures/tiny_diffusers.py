"""A tiny model of every class that diffusers exports as a model.

They share no configuration or inputs, so both are guessed from the names of their arguments.
"""

import functools
import inspect

import diffusers
import torch
from torch.utils._pytree import tree_leaves

TEXT = 32
_SIZES = {
    2: "num_layers num_single_layers num_attention_heads num_heads num_refiner_layers "
    "num_mmdit_layers num_single_dit_layers num_cross_attention_heads "
    "num_key_value_attention_heads",
    1: "layers_per_block num_res_blocks",
    4: "norm_num_groups",
    16: "attention_head_dim cross_attention_head_dim sample_size",
    TEXT: "cross_attention_dim joint_attention_dim caption_channels caption_projection_dim "
    "pooled_projection_dim text_embed_dim text_dim time_embed_dim hidden_size ffn_dim base_dim "
    "encoder_hidden_size decoder_channels",
}


def _build(cls):
    defaults = {n: p.default for n, p in inspect.signature(cls.__init__).parameters.items()}
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    changes = {name: size for name, size in sizes.items() if type(defaults.get(name)) is int}
    for name, default in defaults.items():
        if name.endswith("block_out_channels") and isinstance(default, tuple | list):
            changes[name] = (32,) * len(default)
        if name in ("axes_dims_rope", "rope_axes_dim", "axes_dim") and len(default or ()) == 3:
            changes[name] = (4, 6, 6)
    return cls(**changes)


def _loss(inputs, model):
    output = model(**{name: value.to(model.device) for name, value in inputs.items()})
    return sum(t.float().square().mean() for t in tree_leaves(output) if torch.is_tensor(t))


def _losses(model):
    """One for each layout that the sample may have."""
    first, *names = inspect.signature(model.forward).parameters
    channels = model.config.get("in_channels") or 3
    others = {
        "timestep": torch.tensor([3]),
        "encoder_hidden_states": torch.randn(1, 4, TEXT),
        "pooled_projections": torch.randn(1, TEXT),
        "encoder_attention_mask": torch.ones(1, 4),
        "img_ids": torch.zeros(16, 3),
        "txt_ids": torch.zeros(4, 3),
        "controlnet_cond": torch.randn(1, 3, 128, 128),
    }
    others = {name: value for name, value in others.items() if name in names}
    for shape in [
        (channels, 16, 16),
        (channels, 32, 32),
        (channels, 1, 16, 16),
        (channels, 9, 32, 32),
        (1, channels, 16, 16),
        (16, channels),
        (channels, 2048),
    ]:
        yield functools.partial(_loss, {first: torch.randn(1, *shape), **others})


def architectures():
    """By name, a function that builds one, and one that gives the ways to try of calling it."""
    classes = {name: getattr(diffusers.models, name) for name in diffusers.models.__all__}
    return {
        name: (functools.partial(_build, cls), _losses)
        for name, cls in sorted(classes.items())
        if inspect.isclass(cls) and issubclass(cls, diffusers.ModelMixin)
    }
