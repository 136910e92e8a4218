"""Pipelines, lists and dicts of models under one budget."""

import accelerate
import diffusers
import gguf
import pytest
import saved
import steps
import tidegate
import tidegate.torch
import torch
import zoo
from devices import DEVICE
from isolation import isolated
from torch import nn


def size(pipeline):
    return sum(zoo.size(c) for c in pipeline.components.values() if isinstance(c, nn.Module))


def draw(pipeline, count=4, **options):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    options |= {"num_inference_steps": count, "generator": generator, "output_type": "pt"}
    return pipeline("w3 w4", **options).images


@pytest.mark.parametrize("share", [3, 0.5])
def test_a_pipeline_gives_the_same_image(offload, share):
    expected = draw(saved.text_to_image().to(DEVICE))
    pipeline = saved.text_to_image()
    budget = int(size(pipeline) / share)
    with offload(pipeline, budget) as handle:
        assert (
            tidegate.torch.handle_of(pipeline) is tidegate.torch.handle_of(pipeline.vae) is handle
        )
        assert pipeline.device == DEVICE
        steps.assert_same([draw(pipeline), draw(pipeline)], [expected, expected])
        assert 0 < handle.stats()["peak_device_bytes"] <= budget
    steps.assert_same(draw(pipeline.to(DEVICE)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pipeline_and_a_component_load_by_name(dtype, tmp_path):
    saved.text_to_image().save_pretrained(tmp_path)
    plain = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=dtype).to(DEVICE)
    options = {"budget": size(plain) // 3, "device": DEVICE, "dtype": dtype}
    load = tidegate.torch.from_pretrained
    steps.assert_same(draw(load(diffusers.DiffusionPipeline, tmp_path, **options)), draw(plain))

    unet = load(diffusers.UNet2DConditionModel, tmp_path, subfolder="unet", **options)
    pipeline = load(diffusers.DiffusionPipeline, tmp_path, unet=unet, **options)
    steps.assert_same(draw(pipeline), draw(plain))
    assert tidegate.torch.handle_of(pipeline).stats()["peak_device_bytes"] <= options["budget"]


@isolated
def test_a_pipeline_runs_under_a_total(tmp_path):
    saved.text_to_image().save_pretrained(tmp_path)
    expected = draw(diffusers.DiffusionPipeline.from_pretrained(tmp_path).to(DEVICE))
    pipeline = tidegate.torch.from_pretrained(diffusers.DiffusionPipeline, tmp_path, device=DEVICE)
    steps.assert_same(draw(pipeline), expected)
    again = diffusers.StableDiffusionPipeline.from_pipe(pipeline)
    assert tidegate.torch.offload(again, device=DEVICE) is tidegate.torch.handle_of(pipeline)


def test_the_component_in_the_loop_stays_resident(offload):
    pipeline = saved.text_to_image()
    handle = offload(pipeline, size(pipeline) // 3)
    assert zoo.size(pipeline.unet) < size(pipeline) // 6
    loaded = []

    def note(pipeline, step, timestep, tensors):
        loaded.append(handle.stats()["loaded_bytes"])
        return tensors

    for _ in range(2):
        draw(pipeline, 12, callback_on_step_end=note)
    assert loaded[4] == loaded[10] < loaded[14] == loaded[22]


def test_the_components_around_the_loop_are_loaded_ahead(offload):
    models = [zoo.Stack(12), zoo.Stack(2), zoo.Stack(12)]
    handle = offload(models, 8 * zoo.LAYER)
    x = torch.randn(4, zoo.WIDTH, device=DEVICE)
    for _ in range(3):
        misses = handle.stats()["misses"]
        with torch.no_grad():
            for model in models[0], *[models[1]] * 12, models[2]:
                model(x)
    assert handle.stats()["misses"] - misses <= 2


@pytest.mark.parametrize("together", [True, False])
def test_pipelines_share_components_and_one_budget(offload, together):
    def both():
        first, other = saved.text_to_image(), saved.text_to_image()
        other.unet.conv_out.weight.data *= 2
        parts = first.components | {"unet": other.unet}
        return first, diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)

    expected = [draw(pipeline.to(DEVICE)) for pipeline in both()]
    first, second = both()
    budget = size(first) // 3
    if together:
        handle = offload({"first": first, "second": second}, budget)
    else:
        handle = offload(first, budget)
        assert offload(second, budget) is handle
    steps.assert_same([draw(first), draw(second)], expected)
    assert handle.stats()["peak_device_bytes"] <= budget
    assert tidegate.torch.handle_of(second.unet) is handle
    handle.remove()
    assert not any("_apply" in vars(m) for p in (first, second) for m in p.unet.modules())
    assert first.unet.device.type == second.unet.device.type == "cpu"


def test_a_model_that_cannot_join_leaves_the_others_as_they_were(offload):
    first, wide = zoo.Stack(), nn.Linear(1024, 1024)
    expected = steps.evaluate(zoo.Stack().to(DEVICE))
    handle = offload([first], 3 * zoo.LAYER)
    with pytest.raises(tidegate.BudgetError, match="too small"):
        offload([first, wide], 4 * zoo.LAYER)
    steps.assert_same(steps.evaluate(first), expected)
    assert handle.stats()["budget_bytes"] == 3 * zoo.LAYER
    assert "_apply" not in vars(wide)


@pytest.mark.parametrize("before, after", [(8, 3), (3, 8)])
def test_a_second_call_changes_the_budget(offload, before, after):
    models, expected = [zoo.Stack(12)], steps.evaluate(zoo.Stack(12).to(DEVICE))
    handle = offload(models, before * zoo.LAYER)
    assert offload(models, after * zoo.LAYER) is handle
    for _ in range(3):
        steps.assert_same(steps.evaluate(models[0]), expected)
    assert (after - 2) * zoo.LAYER < handle.stats()["device_bytes"] <= after * zoo.LAYER


@pytest.mark.parametrize(
    "change",
    [
        {"total_budget": "1GiB"},
        {"host_budget": "1MiB"},
        {"trainable": "home"},
        {"split_above": "1MiB"},
        {"trace": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_second_call_refuses_what_it_cannot_change(offload, change):
    models = [zoo.Stack()]
    handle = offload(models, 3 * zoo.LAYER)
    with pytest.raises(ValueError, match=rf"{next(iter(change))}.*remove\(\)"):
        offload(models, 4 * zoo.LAYER, **change)
    assert handle.stats()["budget_bytes"] == 3 * zoo.LAYER


def test_accelerates_offloading_on_top_is_refused(offload):
    pipeline = saved.text_to_image()
    offload(pipeline, size(pipeline) // 3)
    accelerate.cpu_offload(pipeline.text_encoder, DEVICE)
    with pytest.raises(ValueError, match='Accelerate has taken "text_encoder'):
        draw(pipeline)


def test_bad_collections_are_named(offload):
    with pytest.raises(TypeError, match='item "b" must be a torch.nn.Module.*not a str'):
        offload({"a": zoo.Stack(), "b": "name"}, "1MiB")
    with pytest.raises(ValueError, match="list has no torch.nn.Module"):
        offload([], "1MiB")
    models = [zoo.Stack(), zoo.Stack()]
    for model in models:
        offload(model, "1MiB")
    with pytest.raises(ValueError, match="2 budgets of their own"):
        offload(models, "1MiB")
    with pytest.raises(ValueError, match="2 handles"):
        tidegate.torch.handle_of(models)


def test_a_component_keeps_the_blocks_of_a_gguf_file(monkeypatch, tmp_path):
    monkeypatch.setattr(tidegate.torch._loading, "LEAST_ALLOWANCE", 0)
    cls = diffusers.FluxTransformer2DModel
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (4, 6, 6)}
    widths = {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    built = cls(num_layers=2, num_single_layers=2, **sizes, **widths)
    built.save_config(tmp_path)
    saved.write_gguf(gguf.GGUFWriter(tmp_path / "flux.gguf", "flux"), built.state_dict())
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    options = {"config": str(tmp_path), "quantization_config": config}
    plain = cls.from_single_file(str(tmp_path / "flux.gguf"), **options).to(DEVICE)
    budget = zoo.size(plain) // 3
    model = tidegate.torch.from_pretrained(cls, tmp_path / "flux.gguf", budget=budget, **options)

    inputs = [torch.randn(1, 4, 32), torch.randn(1, 4, 32), torch.randn(1, 32), torch.ones(1)]
    inputs = [tensor.to(DEVICE) for tensor in (*inputs, torch.zeros(4, 3), torch.zeros(4, 3))]
    steps.assert_same(model(*inputs).sample, plain(*inputs).sample)
    assert model.proj_out.weight.dtype == torch.uint8
    assert 0 < tidegate.torch.handle_of(model).stats()["peak_device_bytes"] <= budget
