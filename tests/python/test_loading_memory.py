"""A conversion's peak does not grow with the model. The measure is VmHWM, in a new process."""

import shutil
from pathlib import Path

import peak_memory
import pytest
import saved
import tidegate.torch
import torch
import transformers
import zoo
from isolation import isolated
from transformers import AutoModelForCausalLM as CausalLM

pytestmark = pytest.mark.cpu("the measure would count the emulated GPU's memory")

BUDGET, LARGEST = 16 << 20, 4 << 20
LIMIT = BUDGET + 2 * LARGEST + (64 << 20)


def save_in_each_format(model, folder):
    model.save_pretrained(folder)
    saved.gguf_llama(folder, model)
    torch.save(
        model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    large = zoo.llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=16)  # 257 MiB.
    save_in_each_format(large, folder / "large")
    save_in_each_format(zoo.llama(), folder / "tiny")
    yield folder
    shutil.rmtree(folder)


def load(folder, how):
    if how == "checkpoint":
        with torch.device("meta"):
            model = CausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        return tidegate.torch.offload(model.bfloat16(), BUDGET, checkpoint=folder)
    if how == "the library alone":
        return CausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    options = {
        "cast": {"dtype": torch.bfloat16},
        "gguf": {"gguf_file": "model.gguf"},
        "old pickle": {"use_safetensors": False},
        "nf4": {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)},
    }[how]
    return tidegate.torch.from_pretrained(CausalLM, folder, budget=BUDGET, **options)


@pytest.mark.parametrize(
    "how", ["cast", "checkpoint", "gguf", "old pickle", "nf4", "the library alone"]
)
@isolated
def test_the_peak_is_the_budget_and_one_tensors_work(folder, how):
    load(folder / "tiny", how)  # Pages in the libraries' own code, which is not what we measure.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present.
    start = peak_memory.peak_resident_bytes()
    load(folder / "large", how)
    growth = peak_memory.peak_resident_bytes() - start
    print(f"{how}: {growth >> 20} MiB")
    assert (growth > LIMIT) == (how == "the library alone")
