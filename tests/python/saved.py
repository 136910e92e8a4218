"""Tiny models as their libraries save them. Each function fills a folder."""

import json

import diffusers
import gguf
import tokenizers
import torch
import transformers
import zoo
from safetensors.torch import load_file, save_file

WORDS = [f"w{i}" for i in range(zoo.VOCABULARY)]


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", model_max_length=8
    )


def llama(folder, **shape):
    model = zoo.llama(**{"hidden_size": 128, "intermediate_size": 256} | shape)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model.eval()


def sharded(folder):
    zoo.llama().save_pretrained(folder, max_shard_size="100KB")


def unaligned(folder):
    """As the first safetensors files are, GPT-2's among them: the header is not padded."""
    llama(folder)
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = (end - 7).to_bytes(8, "little") + data[8:end] + b" "
    (folder / "model.safetensors").write_bytes(header + data[end:])


def pickled(folder, zipped=True):
    model = zoo.gpt2()
    model.config.save_pretrained(folder)
    path = folder / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=zipped)


def old_pickle(folder):
    pickled(folder, zipped=False)


def mixtral(folder):
    """The file has a tensor for each expert, and the model has them fused."""
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=zoo.VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=4,
    )
    transformers.MixtralForCausalLM(config).save_pretrained(folder)


def untied_t5(folder):
    """As flan-t5 is: the class ties its head to the embedding, and the file does not."""
    zoo.t5().save_pretrained(folder)
    edit_tensors(
        folder, lambda t: t.update({"lm_head.weight": torch.randn_like(t["shared.weight"])})
    )
    edit_config(folder, tie_word_embeddings=False)


def fp8(folder):
    """With a scale for each block."""

    def quantise(tensors):
        for name in [name for name in tensors if "proj" in name]:
            rows, columns = tensors[name].shape
            blocks = tensors[name].view(rows // 128, 128, columns // 128, 128)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(rows, columns)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    llama(folder)
    edit_tensors(folder, quantise)
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
    edit_config(folder, quantization_config=method)


def with_generation_settings(folder):
    model = zoo.llama()
    model.generation_config = transformers.GenerationConfig(repetition_penalty=1.5, min_length=3)
    model.save_pretrained(folder)


def gguf_llama(folder, model=None):
    model = model or zoo.llama()
    config = model.config
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_name("tiny")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_attention_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = model.state_dict().items()
    write_gguf(writer, {names.get_name(name, try_suffixes=[".weight"]): t for name, t in tensors})


def write_gguf(writer, tensors):
    """Matrices become Q8_0."""
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def text_to_image():
    """Stable Diffusion's parts, of which the text encoder is the largest."""
    torch.manual_seed(0)
    text = transformers.CLIPTextConfig(
        vocab_size=zoo.VOCABULARY,
        hidden_size=64,
        intermediate_size=512,
        num_hidden_layers=12,
        num_attention_heads=4,
        max_position_embeddings=8,
        bos_token_id=1,
        eos_token_id=2,
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=64,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(64,), norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=tokenizer(),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.vae.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
