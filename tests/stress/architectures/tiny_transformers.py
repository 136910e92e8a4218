"""A tiny model of every architecture in transformers' registries for four tasks."""

import functools

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 128
_SIZES = {
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank v_head_dim rotary_dim",
    8: "qk_rope_head_dim qk_nope_head_dim",
    64: "hidden_size d_model n_embd embedding_size emb_dim dim word_embed_proj_dim image_size",
    128: "vocab_size decoder_vocab_size intermediate_size d_ff ffn_dim encoder_ffn_dim "
    "decoder_ffn_dim hidden_dim n_inner d_inner moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size max_position_embeddings n_positions",
}
_TASKS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


def _build(kind, task):
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    changes = {name: size for name, size in sizes.items() if type(defaults.get(name)) is int}
    changes |= {name: 1 for name, value in defaults.items() if name.endswith("token_id") and value}
    if isinstance(defaults.get("layer_types"), list):
        changes["layer_types"] = defaults["layer_types"][:2]
    if task == "Seq2SeqLM":
        changes |= {"decoder_start_token_id": 1, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **changes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def _losses(task, model):
    """One way to compute a loss."""
    if task == "ImageClassification":
        inputs = {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.tensor([0, 1])}
    else:
        tokens = torch.randint(3, VOCABULARY, (2, 12))
        inputs = {"input_ids": tokens, "labels": tokens}
    yield lambda model: model(**{k: v.to(model.device) for k, v in inputs.items()}).loss


def architectures():
    """By name, a function that builds one, and one that gives the ways to try of calling it."""
    tasks = {kind: task for task, kinds in _TASKS.items() for kind in kinds}
    return {
        kind: (functools.partial(_build, kind, task), functools.partial(_losses, task))
        for kind, task in sorted(tasks.items())
    }
