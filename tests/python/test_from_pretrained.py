"""from_pretrained() gives what the model's own library gives."""

import functools
import gc
import os
import subprocess

import peft
import pytest
import saved
import steps
import tidegate
import tidegate.torch
import torch
import transformers
import zoo
from devices import DEVICE
from isolation import isolated
from tidegate.torch import _loading
from transformers import AutoModelForCausalLM as CausalLM

BUDGET = 320 << 10
TOKENS = torch.arange(3, 15)[None].to(DEVICE)


@pytest.fixture
def load(monkeypatch, tmp_path):
    """With no least allowance, so that even a tiny model's conversions go to the disk."""
    monkeypatch.setattr(_loading, "LEAST_ALLOWANCE", 0)
    return functools.partial(tidegate.torch.from_pretrained, device=DEVICE, spill_dir=tmp_path)


def seeded(function, *args, **kwargs):
    torch.manual_seed(0)
    return function(*args, **kwargs)


def record(model):
    with torch.no_grad():
        labels = {"labels": TOKENS} if model.config.is_encoder_decoder else {}
        seen = {"logits": model(input_ids=TOKENS, **labels).logits}
    if model.can_generate():
        seen["tokens"] = model.generate(input_ids=TOKENS, max_new_tokens=6)
    return seen


NF4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
ON_THE_CPU = pytest.mark.cpu("the library's own kernels for a GPU are not emulated")
CASES = {
    "plain": (saved.llama, CausalLM, {}),
    "sharded": (saved.sharded, CausalLM, {}),
    "unaligned": (saved.unaligned, CausalLM, {}),
    "cast": (saved.llama, CausalLM, {"dtype": torch.bfloat16}),
    "pickle": (saved.pickled, CausalLM, {}),
    "old pickle": (saved.old_pickle, CausalLM, {}),
    "fused experts": (saved.mixtral, CausalLM, {}),
    "untied head": (saved.untied_t5, transformers.AutoModelForSeq2SeqLM, {}),
    "new head": (saved.llama, transformers.AutoModelForSequenceClassification, {"num_labels": 3}),
    "generation settings": (saved.with_generation_settings, CausalLM, {}),
    "gguf": (saved.gguf_llama, CausalLM, {"gguf_file": "model.gguf"}),
    "fp8": (saved.fp8, CausalLM, {}),
    "nf4": (saved.llama, CausalLM, {"quantization_config": NF4}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[ON_THE_CPU] * (c in ("fp8", "nf4"))) for c in CASES]
)
def test_it_equals_the_librarys_own_result(load, case, tmp_path):
    save, cls, options = CASES[case]
    save(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    plain = seeded(cls.from_pretrained, tmp_path, **options).to(DEVICE)
    model = seeded(load, cls, tmp_path, budget=BUDGET, **options)
    assert type(model) is type(plain) and not model.training
    assert model.config.to_dict() == plain.config.to_dict()
    steps.assert_same(record(model), record(plain))
    steps.assert_same(steps.weights(model), steps.weights(plain))
    stats = tidegate.torch.handle_of(model).stats()
    assert 0 < stats["peak_device_bytes"] <= BUDGET < stats["loaded_bytes"]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before


@ON_THE_CPU
def test_a_tensor_that_is_quantised_in_pieces_has_the_same_blocks(load, tmp_path):
    saved.llama(tmp_path, intermediate_size=5001, num_hidden_layers=1)
    plain = CausalLM.from_pretrained(tmp_path, quantization_config=NF4)
    model = load(CausalLM, tmp_path, budget="512KiB", quantization_config=NF4)
    steps.assert_same(model.state_dict(), plain.state_dict())


def test_torchao_quantises_while_it_loads(load, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    def options():
        config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
        return {"quantization_config": config, "device_map": str(DEVICE)}

    saved.llama(tmp_path)
    plain = CausalLM.from_pretrained(tmp_path, **options())
    model = load(CausalLM, tmp_path, budget=BUDGET, **options())
    steps.assert_same(record(model), record(plain))
    assert tidegate.torch.handle_of(model).stats()["peak_device_bytes"] <= BUDGET


@pytest.mark.parametrize("save", [saved.llama, saved.sharded, saved.pickled, saved.unaligned])
def test_an_unchanged_tensor_keeps_its_file_as_its_home(load, save, tmp_path):
    save(tmp_path)
    model = load(CausalLM, tmp_path, budget=BUDGET, host_budget=0)
    stats = tidegate.torch.handle_of(model).stats()
    assert stats["spilled_bytes"] == stats["loaded_bytes"] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_a_loader_writes_in_place_is_kept(load, dtype, tmp_path):
    class Doubled(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, name):
            model = super().from_pretrained(name, dtype=dtype)
            array = model.lm_head.weight.detach().view(torch.int16).numpy()
            for layer in model.model.layers:
                layer.mlp.up_proj.weight.data[7].mul_(2)
                layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight * 2
            array[3] = 0
            return model

    saved.llama(tmp_path)
    plain = Doubled.from_pretrained(tmp_path).to(DEVICE)
    steps.assert_same(steps.weights(load(Doubled, tmp_path, budget=BUDGET)), steps.weights(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_trains_saves_over_its_checkpoint_and_comes_back(load, dtype, tmp_path):
    saved.llama(tmp_path)
    plain = CausalLM.from_pretrained(tmp_path, dtype=dtype).to(DEVICE)
    expected = steps.evaluate_and_train(plain)
    model = load(CausalLM, tmp_path, budget=BUDGET, dtype=dtype)
    gc.collect()
    steps.assert_same(steps.evaluate_and_train(model), expected)
    model.save_pretrained(tmp_path)
    steps.assert_same(steps.evaluate(model), expected["after"])
    tidegate.torch.handle_of(model).remove()
    steps.assert_same(steps.weights(model), steps.weights(plain))
    steps.assert_same(steps.weights(CausalLM.from_pretrained(tmp_path)), steps.weights(plain))


@pytest.mark.parametrize("number", [{}, {"total_budget": "24MiB", "budget": BUDGET}])
@isolated
def test_it_works_under_a_total(number, tmp_path):
    _loading.LEAST_ALLOWANCE = 0
    saved.mixtral(tmp_path)
    expected = steps.snapshot(record(CausalLM.from_pretrained(tmp_path).to(DEVICE)))
    for _ in range(2):
        model = tidegate.torch.from_pretrained(CausalLM, tmp_path, device=DEVICE, **number)
        assert tidegate.torch.handle_of(model).stats()["spilled_bytes"] < zoo.size(model)
        steps.assert_same(record(model), expected)


@pytest.mark.parametrize("how", ["on top", "by name", "auto class"])
def test_a_trained_adapter_loads(load, how, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    saved.llama(base)
    tuned = zoo.with_lora(CausalLM.from_pretrained(base)).eval()
    tuned.peft_config["default"].task_type = "CAUSAL_LM"
    tuned.save_pretrained(adapter)
    if how == "on top":
        model = peft.PeftModel.from_pretrained(load(CausalLM, base, budget=BUDGET), adapter)
    else:
        cls = CausalLM if how == "by name" else peft.AutoPeftModelForCausalLM
        model = load(cls, adapter, budget=BUDGET)
    steps.assert_same(record(model), record(tuned.to(DEVICE)))
    assert tidegate.torch.handle_of(model).stats()["peak_device_bytes"] <= BUDGET


@pytest.mark.parametrize("budget", [BUDGET, "1GiB"])
def test_a_file_that_another_process_overwrites_never_shows_in_the_model(load, budget, tmp_path):
    expected = steps.evaluate(saved.llama(tmp_path).to(DEVICE))
    model = load(CausalLM, tmp_path, budget=budget)
    path = tmp_path / "model.safetensors"
    subprocess.run(["dd", f"of={path}"], input=bytes(path.stat().st_size), check=True)
    if budget == BUDGET:
        with pytest.raises(Exception, match="changed while in use"):
            steps.evaluate(model)
    else:
        steps.assert_same(steps.evaluate(model), expected)


def test_models_may_share_a_module_that_has_no_weights(load, tmp_path):
    """Some of the library's models have one activation module for the whole process."""
    models, shared = [zoo.llama(), zoo.llama()], torch.nn.SiLU()
    for model in models:
        model.model.layers[0].mlp.act_fn = shared
        tidegate.torch.offload(model, BUDGET)
    expected = steps.evaluate(zoo.llama().to(DEVICE))
    steps.assert_same([steps.evaluate(model) for model in models], [expected] * 2)
    assert len(set(map(tidegate.torch.handle_of, models))) == 2


def test_the_librarys_report_comes_along(load, tmp_path):
    saved.llama(tmp_path)
    cls = transformers.AutoModel
    model, report = load(cls, tmp_path, budget=BUDGET, output_loading_info=True)
    assert report["unexpected_keys"] == {"lm_head.weight"}
    handle = tidegate.torch.handle_of(model)
    assert tidegate.torch.handle_of(model.layers[1]) is handle
    handle.remove()
    with pytest.raises(ValueError, match="LlamaModel is not offloaded"):
        tidegate.torch.handle_of(model)


def _open_files():
    gc.collect()
    paths = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    with open("/proc/self/maps") as maps:
        return "\n".join(paths) + maps.read()


def _truncate_a_pickle(folder):
    (folder / "model.safetensors").unlink()
    saved.pickled(folder)
    os.truncate(folder / "pytorch_model.bin", 100_000)


def _truncate(folder):
    os.truncate(folder / "model.safetensors", 100_000)


@pytest.mark.parametrize(
    ("damage", "options", "error", "words"),
    [
        (_truncate, {}, ValueError, "model.safetensors"),
        (_truncate_a_pickle, {}, ValueError, "pytorch_model.bin"),
        (lambda f: (f / "model.safetensors").unlink(), {}, OSError, "model.safetensors"),
        (None, {"budget": 4096, "dtype": torch.bfloat16}, tidegate.BudgetError, "too small"),
        (None, {"budget": "lots"}, ValueError, "budget"),
        (None, {"weights_only": False}, ValueError, "run code"),
        (None, {"device_map": "auto"}, ValueError, "device_map"),
        (None, {"device_map": {"model": "cpu", "lm_head": "disk"}}, ValueError, "device_map"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(
    load, damage, options, error, words, tmp_path
):
    saved.llama(tmp_path)
    if damage:
        damage(tmp_path)
    before = dict(os.environ), dict(vars(torch.UntypedStorage)), torch.from_numpy
    with pytest.raises(error, match=words):
        load(CausalLM, tmp_path, **{"budget": BUDGET} | options)
    assert str(tmp_path) not in _open_files()
    assert (dict(os.environ), torch.from_numpy) == (before[0], before[2])
    assert "from_file" not in vars(torch.UntypedStorage).keys() - before[1].keys()


def test_a_pickle_that_would_run_code_is_refused(load, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    zoo.gpt2().config.save_pretrained(tmp_path)
    torch.save({"weight": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="(?s)pytorch_model.bin.*weights_only"):
        load(CausalLM, tmp_path, budget=BUDGET)
    assert not (tmp_path / "ran").exists()


def test_the_first_argument_is_a_class():
    with pytest.raises(TypeError, match="AutoModelForCausalLM, not 'gpt2'"):
        tidegate.torch.from_pretrained("gpt2", CausalLM)


def _real_inputs(name):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(10, 1000, (1, 16), generator=generator)
    if "whisper" in name:
        return {"input_features": torch.randn(1, 80, 3000, generator=generator)}
    if "wav2vec2" in name:
        return {"input_values": torch.randn(1, 16000, generator=generator)}
    if "vit" in name or "detr" in name:
        return {"pixel_values": torch.randn(1, 3, 224, 224, generator=generator)}
    return {"input_ids": tokens}


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name, task",
    [
        ("google/flan-t5-small", "Seq2SeqLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
        ("openai-community/gpt2", "CausalLM"),
        ("openai/whisper-small", "SpeechSeq2Seq"),
        ("facebook/bart-large-cnn", "Seq2SeqLM"),
        ("google/vit-base-patch16-224", "ImageClassification"),
        ("facebook/wav2vec2-base-960h", "CTC"),
        ("facebook/detr-resnet-50", "ObjectDetection"),
    ],
)
def test_real_model(name, task):
    if "detr" in name:
        pytest.importorskip("timm", reason="the model's backbone is timm's")
    cls = getattr(transformers, f"AutoModelFor{task}")
    inputs = {key: value.to(DEVICE) for key, value in _real_inputs(name).items()}

    @torch.no_grad()
    def use(model):
        if not model.can_generate():
            return model(**inputs).logits
        options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        result = model.generate(**inputs, **options)
        return result["sequences"], list(result["logits"])

    def attempt(budget):
        model = seeded(tidegate.torch.from_pretrained, cls, name, budget=budget, device=DEVICE)
        steps.assert_same(use(model), expected)
        stats = tidegate.torch.handle_of(model).stats()
        assert 0 < stats["peak_device_bytes"] <= budget < stats["loaded_bytes"]
        return budget, stats["spilled_bytes"]

    plain = seeded(cls.from_pretrained, name).to(DEVICE)
    expected = use(plain)
    budget, spilled = steps.in_a_third(plain, attempt)
    print(f"{name}: {zoo.size(plain) >> 20} MiB in {budget >> 20}, with {spilled >> 20} copied")
