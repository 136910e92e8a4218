"""Files from the gguf package's writer, read through the C interface and by the command."""

import ctypes
import os
import zlib
from pathlib import Path

import pytest
from commands import run_command
from tidegate import _abi, _c

np = pytest.importorskip("numpy")
gguf = pytest.importorskip("gguf")
Type, Value = gguf.GGMLQuantizationType, gguf.GGUFValueType

pytestmark = pytest.mark.cpu("no device takes part")


def random_tensor(kind, shape, seed=0):
    """Its type, its shape, and its bytes as the writer takes them."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    rows = (*shape[:-1], shape[-1] // elements * size)
    return kind, shape, np.random.default_rng(seed).integers(256, size=rows, dtype=np.uint8)


def one_of_each_type():
    tensors = {}
    for number, kind in enumerate(Type):
        shape = (*(2, 1, 5)[: number % 4], 3 * gguf.GGML_QUANT_SIZES[kind][0])
        tensors[f"blk.{number // 3}.{kind.name}.weight"] = random_tensor(kind, shape, number)
    return tensors


def write(path, tensors, alignment=None, metadata=(), **options):
    """Returns the paths of the parts."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment is not None:
        writer.add_custom_alignment(alignment)
    for entry in metadata:
        writer.add_key_value(*entry)
    for name, (kind, _, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    paths = writer.format_shard_names(path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return paths


def entries_of(path):
    """Each name's type, shape, file, offset and size, from the C interface."""
    checkpoint, count = _c.Handle("checkpoint", os.fsencode(path)), ctypes.c_uint64()
    _c.api.tg_checkpoint_count(checkpoint, ctypes.byref(count))
    found = {}
    for index in range(count.value):
        e = _abi.tg_checkpoint_entry()
        _c.api.tg_checkpoint_tensor(checkpoint, index, ctypes.byref(e))
        shape, file = tuple(e.shape[: e.dimensions]), Path(os.fsdecode(e.path))
        found[e.name.decode()] = e.dtype.decode(), shape, file, e.offset, e.size
    return found


def assert_reads(path, tensors):
    found = {
        name: (dtype, shape, file.read_bytes()[offset : offset + size])
        for name, (dtype, shape, file, offset, size) in entries_of(path).items()
    }
    assert found == {n: (k.name, shape, data.tobytes()) for n, (k, shape, data) in tensors.items()}
    crcs = {name: zlib.crc32(data.tobytes()) for name, (_, _, data) in tensors.items()}
    assert run_command("stream", path)["tensors"] == crcs


def assert_refused(path, cause, error=ValueError):
    with pytest.raises(error, match=cause) as raised:
        entries_of(path)
    assert str(path.parent) in str(raised.value)
    for command in ("stream", "plan"):
        assert str(raised.value) in run_command(command, path, status=2)


@pytest.mark.parametrize("alignment", [None, 1, 8, 64, 4096])
def test_every_type_is_read_as_it_was_written(tmp_path, alignment):
    tensors = one_of_each_type()
    [path] = write(tmp_path / "model.gguf", tensors, alignment)
    assert_reads(path, tensors)
    theirs = {t.name: (t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors}
    assert {name: entry[3:] for name, entry in entries_of(tmp_path).items()} == theirs


def test_metadata_of_every_type_is_passed_over(tmp_path):
    plain = [kind for kind in Value if kind != Value.ARRAY]
    values = {kind: "caf\xe9" if kind == Value.STRING else 1 for kind in plain}
    metadata = [
        *((f"one.{kind.name}", value, kind) for kind, value in values.items()),
        *((f"many.{kind.name}", [value] * 3, Value.ARRAY, kind) for kind, value in values.items()),
        ("nested", [[[1, 2], [3]], [["a", ""]], [[0.5]]], Value.ARRAY),
        ("tokenizer.ggml.tokens", [f"token {n}" for n in range(50_000)], Value.ARRAY),
        ("long", "x" * 1_000_000, Value.STRING),
    ]
    tensors = {"gr\xf6\xdfe": random_tensor(Type.Q4_K, (2, 256))}
    assert_reads(write(tmp_path / "model.gguf", tensors, 64, metadata)[0], tensors)


def test_empty_tensors_high_ranks_and_no_tensors(tmp_path):
    tensors = {
        "empty": random_tensor(Type.Q8_0, (0, 32)),
        "video": random_tensor(Type.F16, (2, 3, 1, 2, 5)),
        "last": random_tensor(Type.F32, (0,)),
    }
    assert_reads(write(tmp_path / "a.gguf", tensors)[0], tensors)
    assert_reads(write(tmp_path / "vocabulary.gguf", {})[0], {})


@pytest.mark.parametrize("alignment", [None, 8, 256])
@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_is_read_from_any_part_or_its_folder(tmp_path, alignment, small_first_shard):
    tensors = one_of_each_type()
    options = {"split_max_tensors": 11, "small_first_shard": small_first_shard}
    parts = write(tmp_path / "model.gguf", tensors, alignment, **options)
    assert len(parts) == 4 + small_first_shard
    for path in (*parts, tmp_path):
        assert_reads(path, tensors)


def test_a_model_streams_by_its_blocks(tmp_path):
    names = [f"blk.{n}.{part}.weight" for n in range(12) for part in ("attn_q", "ffn_up")]
    tensors = {
        name: random_tensor(Type.Q4_K, (1024, 1024), seed)
        for seed, name in enumerate(["token_embd.weight", *names, "output.weight"])
    }
    write(tmp_path / "model.gguf", tensors, split_max_tensors=9)
    smallest = run_command("plan", tmp_path)["smallest_budget_bytes"]
    report = run_command("stream", tmp_path, f"--budget={smallest}", "--passes=2")
    assert report["layers"] == 14
    assert report["peak_device_bytes"] <= smallest < report["bytes"] / 4
    assert report["tensors"] == {n: zlib.crc32(t[2].tobytes()) for n, t in tensors.items()}


def test_a_big_endian_file_is_refused(tmp_path):
    [path] = write(tmp_path / "model.gguf", one_of_each_type(), endianess=gguf.GGUFEndian.BIG)
    assert_refused(path, "big-endian")


def test_a_truncated_or_missing_part_is_named(tmp_path):
    parts = write(tmp_path / "model.gguf", one_of_each_type(), split_max_tensors=12)
    os.truncate(parts[2], parts[2].stat().st_size - 100)
    assert_refused(parts[0], "00003-of-00003.gguf: the file is truncated")
    parts[1].unlink()
    assert_refused(parts[2], "part 2 of 3 is missing.*00002-of-00003.gguf", FileNotFoundError)


def test_a_part_of_another_model_is_refused(tmp_path):
    tensors = one_of_each_type()
    ours = write(tmp_path / "ours.gguf", tensors, split_max_tensors=12)
    tensors.popitem()
    theirs = write(tmp_path / "theirs.gguf", tensors, split_max_tensors=12)
    theirs[1].replace(ours[1])
    assert_refused(ours[0], f"00002-of-00003.gguf: it belongs to a model of {len(tensors)} tensors")


def test_a_recording_does_not_replace_a_part(tmp_path):
    parts = write(tmp_path / "model.gguf", one_of_each_type(), split_max_tensors=12)
    assert "a checkpoint's file" in run_command("stream", parts[0], "--trace", parts[1], status=2)
