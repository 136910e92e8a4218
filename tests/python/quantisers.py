"""A small Llama in each quantised form, as its library makes it."""

import torch
import transformers
import zoo
from devices import DEVICE
from torch import nn


def _llama():
    return zoo.llama(hidden_size=128, intermediate_size=256)


def _bitsandbytes(folder, **options):
    _llama().save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**options)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=config, device_map=str(DEVICE))


def nf4(folder):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return _bitsandbytes(folder, load_in_4bit=True, **options)


def bitsandbytes_int8(folder):
    return _bitsandbytes(folder, load_in_8bit=True)


def torchao_int8(folder):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = _llama()
    quantize_(model.model.layers, Int8WeightOnlyConfig())
    return model


def _quanto(weights):
    from optimum import quanto

    model = _llama()
    quanto.quantize(model.model.layers, weights=weights)
    quanto.freeze(model)
    return model


def quanto_int8(folder):
    return _quanto("qint8")


def _replace_linears(model, replace):
    for module in list(model.model.layers.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, replace(child))
    return model


def gguf_q4(folder):
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def replace(linear):
        kind = gguf.GGMLQuantizationType.Q4_0
        blocks = torch.tensor(gguf.quantize(linear.weight.detach().numpy(), kind))
        layer = GGUFLinear(linear.in_features, linear.out_features, compute_dtype=torch.float32)
        layer.weight = GGUFParameter(blocks, quant_type=kind)
        return layer

    return _replace_linears(_llama(), replace)


def layerwise_fp8(folder):
    from diffusers.hooks import apply_layerwise_casting

    model = _llama().requires_grad_(False)
    apply_layerwise_casting(model.model.layers, torch.float8_e4m3fn, torch.float32)
    return model


class Scaled(torch.Tensor):
    """A subclass that no library knows."""

    @staticmethod
    def __new__(cls, values, scale):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=scale.dtype, device=scale.device)

    def __init__(self, values, scale):
        self.values_, self.scale = values, scale

    def __tensor_flatten__(self):
        return ["values_", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(inner["values_"], inner["scale"])

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            x, weight, *bias = args
            return func(x, weight.values_ * weight.scale, *bias)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        device = (kwargs or {}).get("device", args[0].device)
        return Scaled(args[0].values_.detach().to(device), args[0].scale.detach().to(device))


def own_subclass(folder):
    def replace(linear):
        scale = linear.weight.detach().abs().amax(1, keepdim=True) / 127
        values = (linear.weight.detach() / scale).round().to(torch.int8)
        linear.weight = nn.Parameter(Scaled(values, scale), requires_grad=False)
        return linear

    return _replace_linears(_llama(), replace)
