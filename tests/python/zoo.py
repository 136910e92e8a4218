"""Models to offload. Each call builds the same weights on the CPU, with dropout on."""

import peft
import torch
import transformers
from devices import DEVICE
from torch import nn

VOCABULARY = 128
PAGE = 4096
WIDTH = 128
#: What one layer of a `Stack` takes of a budget: its weight, and a page for its bias.
LAYER = WIDTH * WIDTH * 4 + PAGE

_TEXT = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=None)
_SHAPE = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4)


def gpt2(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_embd=64, n_layer=4, n_head=4, n_positions=32, **_TEXT)
    return transformers.GPT2LMHeadModel(config)


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=0, **_TEXT
    )
    return transformers.T5ForConditionalGeneration(config)


def bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(max_position_embeddings=32, **_SHAPE, **_TEXT)
    return transformers.BertForMaskedLM(config)


def llama(**shape):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(attention_dropout=0.1, **(_SHAPE | shape), **_TEXT)
    return transformers.LlamaForCausalLM(config)


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[128, 256], depths=[2, 4], num_labels=10
    )
    return transformers.ResNetForImageClassification(config)


def with_lora(model):
    torch.manual_seed(0)
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        r=4,
        lora_dropout=0.1,
        target_modules=["c_attn"] if is_gpt2 else ["q_proj", "v_proj"],
        fan_in_fan_out=is_gpt2,
        # The default starts B at zero, and then the gradient of A is zero whatever happens.
        init_lora_weights=False,
    )
    return peft.get_peft_model(model, config)


def with_checkpointing(model, kind):
    """`kind` is "plain", "reentrant" or "non_reentrant"."""
    if kind != "plain":
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
        model.enable_input_require_grads()
        model.config.use_cache = False
    return model


class Stack(nn.Module):
    """Equal layers, with a loss. Subclasses change `body`."""

    def __init__(self, depth=8):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def body(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x

    def forward(self, x):
        logits = self.body(x)
        return {"loss": logits.float().square().mean(), "logits": logits}


def batch(model, step=0):
    """Keyword arguments on the device, with which `model` returns "loss" and "logits"."""
    return {name: tensor.to(DEVICE) for name, tensor in _batch(model, step).items()}


def _batch(model, step):
    generator = torch.Generator().manual_seed(step)
    if isinstance(model, Stack):
        return {"x": torch.randn(4, WIDTH, generator=generator).to(model.layers[0].weight.dtype)}
    if model.main_input_name == "pixel_values":
        images = torch.randn(2, 3, 64, 64, generator=generator)
        return {"pixel_values": images, "labels": torch.randint(10, (2,), generator=generator)}
    tokens = torch.randint(2, VOCABULARY, (2, 12), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def tensors(model):
    """Every parameter and buffer by name, those outside `state_dict()` included."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def size(model):
    return sum(tensor.nbytes for tensor in tensors(model).values())
