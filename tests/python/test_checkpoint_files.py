"""Checkpoints whose files are replaced, deleted or overwritten while a model streams from them."""

import ctypes
import errno
import gc
import io
import multiprocessing
import os
import resource
import shutil
import subprocess

import pytest
import safetensors.torch
import tidegate.torch
import torch
import transformers
from devices import DEVICE
from isolation import isolated
from tidegate.torch._mapped_files import MappedFile
from torch import nn

WIDTH, DEPTH = 512, 20
X = torch.ones(2, WIDTH)
CHANGED = "model.safetensors: the file changed while in use"
#: Each holds less than half of the layers.
under_each_limit = pytest.mark.parametrize(
    "limit", [{"budget": "3MiB"}, {"total_budget": "10MiB"}], ids=["budget", "total"]
)


def layers(seed=0):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))).requires_grad_(False)


def streamed(path, limit):
    """A model that streams from the path, and its handle."""
    with torch.device("meta"):
        model = layers()
    options = {"checkpoint": path, "device": DEVICE, "host_budget": 0}
    return model, tidegate.torch.offload(model, **limit, **options)


def save(model, folder):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    return path


def output_of(model):
    return model(X.to(DEVICE)).cpu()


def open_files(folder):
    links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


@under_each_limit
@pytest.mark.parametrize("shard_size", ["1GB", "1MB"])
@isolated
def test_a_model_is_saved_over_its_own_checkpoint(tmp_path, limit, shard_size):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=3, **sizes)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path, max_shard_size="2MB" if shard_size == "1MB" else "1GB")
    tokens = torch.arange(8)[None].to(DEVICE)
    with torch.no_grad():
        expected = plain.to(DEVICE)(tokens).logits.cpu()
        del plain
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
        handle = tidegate.torch.offload(model, **limit, checkpoint=tmp_path, device=DEVICE)
        for _ in range(2):
            model.save_pretrained(tmp_path, max_shard_size=shard_size)
            assert torch.equal(model(tokens).logits.cpu(), expected)
        handle.remove()
        for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
            assert torch.equal(each.to(DEVICE)(tokens).logits.cpu(), expected)


def save_to_an_open_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


PICKLERS = {
    "by name": torch.save,
    "to an open file": save_to_an_open_file,
    "in the old format": lambda s, path: torch.save(s, path, _use_new_zipfile_serialization=False),
}


@under_each_limit
@pytest.mark.parametrize("pickler", PICKLERS)
@isolated
def test_a_model_is_saved_over_its_own_pickle(tmp_path, limit, pickler):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=3, **sizes)
    cls, path = transformers.AutoModelForCausalLM, tmp_path / "pytorch_model.bin"
    plain, tokens = cls.from_config(config).eval(), torch.arange(8)[None].to(DEVICE)
    config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), path)
    with torch.no_grad():
        plain.lm_head.weight.mul_(2)
        expected = plain.to(DEVICE)(tokens).logits.cpu()
        del plain
        model = tidegate.torch.from_pretrained(cls, tmp_path, **limit, device=DEVICE, host_budget=0)
        model.lm_head.weight.mul_(2)
        for _ in range(2):
            PICKLERS[pickler](model.state_dict(), path)
            assert torch.equal(model(tokens).logits.cpu(), expected)
        tidegate.torch.handle_of(model).remove()
        for each in (model, cls.from_pretrained(tmp_path)):
            assert torch.equal(each.to(DEVICE)(tokens).logits.cpu(), expected)


def write_at_the_start(path, mode):
    with open(path, mode) as file:
        file.write(b"new")


def write_through_a_link(path):
    (link := path.with_name("link")).symlink_to(path.name)
    link.write_bytes(b"new")
    assert link.is_symlink()


def copy_over(path):
    path.with_name("source").write_bytes(b"new")
    shutil.copyfile(path.with_name("source"), path)


#: Each with what it makes of the file's contents.
WRITES = [
    (lambda path: write_at_the_start(path, "wb"), lambda old: b"new"),
    (lambda path: write_at_the_start(path, "r+b"), lambda old: b"new" + old[3:]),
    (lambda path: write_at_the_start(path, "ab"), lambda old: old + b"new"),
    (lambda path: os.close(os.open(path, os.O_WRONLY | os.O_TRUNC)), lambda old: b""),
    (lambda path: os.truncate(path, 100), lambda old: old[:100]),
    (write_through_a_link, lambda old: b"new"),
    (copy_over, lambda old: b"new"),
]


@under_each_limit
@isolated
def test_what_this_process_writes_reaches_the_file_and_not_the_model(tmp_path, limit):
    expected = output_of(layers().to(DEVICE))
    for write, result in WRITES:
        path = save(layers(), tmp_path)
        path.chmod(0o640)
        old = path.read_bytes()
        model, handle = streamed(path, limit)
        write(path)
        assert torch.equal(output_of(model), expected)
        assert (path.read_bytes() == result(old)) is True
        assert path.stat().st_mode & 0o777 == 0o640
        handle.remove()
    assert sorted(os.listdir(tmp_path)) == ["link", "model.safetensors", "source"]


@isolated
def test_a_save_with_no_room_beside_the_checkpoint_loses_nothing(tmp_path):
    path, expected = save(layers(), tmp_path), output_of(layers().to(DEVICE))
    old = path.read_bytes()
    model, _ = streamed(path, {"budget": "3MiB"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    with pytest.raises(OSError, match="model.safetensors.*under another name") as caught:
        torch.save(model.state_dict(), path)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (path.read_bytes() == old) is True and os.listdir(tmp_path) == [path.name]
    assert torch.equal(output_of(model), expected)


@isolated
def test_a_mapped_checkpoint_is_written_through_another_of_its_names(tmp_path):
    path, link = tmp_path / "weights", tmp_path / "second name"
    path.write_bytes(bytes([7]) * 8192)
    os.link(path, link)
    mapped = MappedFile(str(path)).storage(0, 8192)
    assert not open_files(tmp_path)
    link.write_bytes(b"new")
    assert link.read_bytes() == b"new" and path.stat().st_size == 8192
    assert mapped.tolist() == [7] * 8192


@isolated
def test_a_checkpoint_that_is_no_longer_in_use_is_written_in_place(tmp_path):
    path = save(layers(), tmp_path)
    os.link(path, tmp_path / "second name")
    streamed(path, {"budget": "3MiB"})[1].remove()
    gc.collect()
    path.write_bytes(b"new")
    assert (tmp_path / "second name").stat().st_size == 3


@under_each_limit
@pytest.mark.parametrize("replaced", [False, True])
@isolated
def test_a_file_that_loses_its_name_keeps_its_contents(tmp_path, limit, replaced):
    plain = layers()
    path, expected = save(plain, tmp_path), output_of(layers().to(DEVICE))
    model, handle = streamed(path, limit)
    assert len(open_files(tmp_path)) <= 3
    path.unlink()
    if replaced:
        save(layers(seed=1), tmp_path)
    for _ in range(3):
        assert torch.equal(output_of(model), expected)
    assert model[0].weight.tolist() == plain[0].weight.tolist()
    model[1].weight.add_(1)
    assert torch.equal(model[1].weight.cpu(), plain[1].weight + 1)


@isolated
def test_the_file_is_closed_with_the_model(tmp_path):
    model, handle = streamed(save(layers(), tmp_path), {"budget": "3MiB"})
    output_of(model)
    assert open_files(tmp_path)
    handle.remove()
    del model, handle
    gc.collect()
    assert not open_files(tmp_path)


def streamed_from_300_shards(folder, limits):
    """A plain model, and the same from a file for each layer under those limits on descriptors."""

    def build():
        return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(300)))

    plain, entries = build(), []
    for number, (name, tensor) in enumerate(plain.state_dict().items()):
        safetensors.torch.save_file({name: tensor}, folder / f"{number}.safetensors")
        entries.append(f'"{name}": "{number}.safetensors"')
    index = folder / "model.safetensors.index.json"
    index.write_text('{"weight_map": {' + ",".join(entries) + "}}")
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with torch.device("meta"):
        model = build()
    tidegate.torch.offload(model, "4MiB", checkpoint=index, device=DEVICE, host_budget=0)
    return plain, model


def assert_same_weights(model, plain):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.cpu(), theirs)


@isolated
def test_more_shards_than_descriptors_are_deleted(tmp_path):
    limits = 256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    plain, model = streamed_from_300_shards(tmp_path, limits)
    for path in list(tmp_path.iterdir()):
        path.unlink()
    assert_same_weights(model, plain)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits


def rename_over(path):
    path.with_name("new").write_bytes(b"new")
    path.with_name("new").replace(path)


def delete_within_folder(path):
    folder = os.open(path.parent, os.O_RDONLY)
    os.unlink(path.name, dir_fd=folder)
    os.close(folder)


@isolated
def test_shards_that_are_read_by_name_outlast_this_processs_saves(tmp_path):
    plain, model = streamed_from_300_shards(tmp_path, (512, 512))
    changes = [
        lambda path: torch.save({}, path),
        lambda path: safetensors.torch.save_file({}, path),
        lambda path: path.rename(path.with_suffix(".old")),
        rename_over,
        os.remove,
        delete_within_folder,
    ]
    for number in range(300):
        changes[number % len(changes)](tmp_path / f"{number}.safetensors")
    assert_same_weights(model, plain)


@isolated
def test_a_shard_that_cannot_be_kept_open_is_not_deleted(tmp_path):
    plain, model = streamed_from_300_shards(tmp_path, (256, 256))
    with pytest.raises(OSError, match="still read from .*safetensors.*ulimit") as caught:
        for number in range(300):
            os.remove(tmp_path / f"{number}.safetensors")
    assert caught.value.errno == errno.EMFILE
    assert_same_weights(model, plain)


def through_torch_save(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_its_address(tensor):
    data = ctypes.string_at(tensor.cpu().data_ptr(), tensor.nbytes)
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape)


def in_a_forked_child(tensor):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def add_up():
        try:
            sender.send(tensor.sum().item())
        except RuntimeError as error:
            sender.send(error)

    child = multiprocessing.get_context("fork").Process(target=add_up)
    child.start()
    child.join()
    if receiver.poll() and isinstance(result := receiver.recv(), RuntimeError):
        raise result


ROUTES = {
    "resizing": lambda tensor: tensor.resize_(2 * WIDTH, WIDTH),
    "an operator": lambda tensor: tensor * 1,
    "a row": lambda tensor: torch.stack([tensor[0].clone(), *tensor[1:].clone()]),
    "a lookup": lambda tensor: torch.embedding(tensor, torch.arange(WIDTH, device=DEVICE)),
    "a write": lambda tensor: tensor.mul_(1).clone(),
    "tolist": lambda tensor: torch.tensor(tensor.tolist()),
    "numpy": lambda tensor: torch.tensor(tensor.numpy(force=True)),
    "torch.save": through_torch_save,
    "safetensors": lambda t: safetensors.torch.load(safetensors.torch.save({"t": t}))["t"],
}
if DEVICE.type == "cpu":
    ROUTES["an address"] = through_its_address
    ROUTES["a child"] = in_a_forked_child
    ROUTES["resizing its storage"] = lambda tensor: tensor.untyped_storage().resize_(2 << 20)
    if hasattr(torch.Tensor, "const_data_ptr"):
        ROUTES["const_data_ptr"] = lambda tensor: tensor.const_data_ptr()
    ROUTES["DLPack"] = lambda tensor: torch.from_dlpack(tensor).clone()


@under_each_limit
@pytest.mark.parametrize("truncated", [False, True])
@isolated
def test_a_change_by_another_process_is_an_error_on_every_route(tmp_path, limit, truncated):
    plain = layers()
    path = save(plain, tmp_path)
    model, handle = streamed(path, limit)
    output_of(model)
    handle.park()
    contents = b"" if truncated else safetensors.torch.save(layers(seed=1).state_dict())
    another_process = ["dd", f"of={path}", *([] if truncated else ["conv=notrunc"])]
    subprocess.run(another_process, input=contents, check=True)

    outcomes = {}
    for layer, (name, route) in zip(model, ROUTES.items(), strict=False):
        try:
            route(layer.weight)
            outcomes[name] = "no error"
        except (RuntimeError, ValueError) as error:
            outcomes[name] = CHANGED if CHANGED in str(error) else str(error)
    assert outcomes == dict.fromkeys(ROUTES, CHANGED)
    for _ in range(2):
        with pytest.raises((RuntimeError, ValueError), match=CHANGED):
            output_of(model)
    # It either fails, or leaves the weights in the file.
    with pytest.raises((RuntimeError, ValueError), match=CHANGED):
        handle.remove()
        model[0].weight.clone()
