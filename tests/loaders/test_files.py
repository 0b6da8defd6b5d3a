"""The containers, against gguf-py, llama.cpp's splitter and the safetensors library."""

import gc
import json
import os
import random
import struct
import subprocess
import tracemalloc
import weakref

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_nibble.errors import ModelFileError
from comfy_nibble.kernels.dtypes import DTYPES
from comfy_nibble.kernels.encode import encode
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.loaders import inspection
from comfy_nibble.loaders.files import gguf_file, holes, open_model_file
from comfy_nibble.loaders.identity import Identity
from comfy_nibble.ops import ggml  # noqa: F401  # or the first read imports it, inside what a test measures
from comfy_nibble.tests.support import gguf_files, libggml
from comfy_nibble.tests.support.raw_gguf import ARRAY, STRING, Entry, RawGguf, text
from comfy_nibble.tests.support.references import noise

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows does not let a mapped file change")
FUZZ_CASES = int(os.environ.get("NIBBLE_FUZZ_CASES", 1500))


WEIGHTS = {"a.weight": noise(8, 64), "a.bias": noise(8), "b.weight": noise(4, 32), "c.weight": noise(2, 3, 1, 2, 2)}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoded(file):
    return {name: tensor.decode() for name, tensor in file.tensors.items()}


def write_split(folder, **options):
    writer = gguf.GGUFWriter(folder / "model.gguf", "flux", split_max_tensors=2, **options)
    writer.add_array("comfy.gguf.orig_shape.c.weight", [6, 4])
    for name, weight in WEIGHTS.items():
        writer.add_tensor(name, weight.numpy())
    finish(writer)
    return sorted(folder.glob("model-*.gguf"))


def write_shards(folder, index=True):
    places = {name: f"model-{1 + i // 2:05}-of-00002.safetensors" for i, name in enumerate(WEIGHTS)}
    for shard in set(places.values()):
        safetensors.torch.save_file({n: w for n, w in WEIGHTS.items() if places[n] == shard}, folder / shard)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return sorted(folder.glob("*.safetensors"))


def write_every_value(path):
    writer = gguf.GGUFWriter(path, "flux")
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{kind}")(kind, 7 if kind[0] == "u" else -7)
    writer.add_bool("bool", True)
    writer.add_string("string", "模型 é")
    writer.add_array("tokens", ["a", "", "▁b", "🙂"])
    writer.add_array("scores", [0.5, -1.0])
    writer.add_array("comfy.gguf.orig_shape.Q8_0", [4, 16])
    for dtype in ("float16", "float32", "float64", "int8", "int16", "int32", "int64"):
        writer.add_tensor(dtype, np.arange(-3, 3).astype(dtype).reshape(2, 3))
    blocks = gguf_files.encode(noise(2, 32), "Q8_0")[0].numpy()
    writer.add_tensor("Q8_0", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    finish(writer)
    return path


def test_keys_offsets_and_values_are_those_of_gguf_py(tmp_path):
    path = write_every_value(tmp_path / "a.gguf")
    file, reference = open_model_file(path), gguf.GGUFReader(path)
    found = {key: v.read() if isinstance(v, gguf_file.Array) else v for key, v in file.metadata.items()}
    assert found == {key: field.contents() for key, field in reference.fields.items() if not key.startswith("GGUF.")}
    for expected in reference.tensors:
        tensor = file.tensors[expected.name]
        assert (tensor.type, tensor.offset) == (expected.tensor_type.name, expected.data_offset)
        assert tensor.raw().numpy().tobytes() == expected.data.tobytes()
        if tensor.dtype:
            np.testing.assert_array_equal(tensor.read().numpy(), expected.data, strict=True)
    assert file.tensors["Q8_0"].read().shape == (4, 16)


def test_type_ids_and_block_sizes_are_those_of_gguf_py(tmp_path):
    kinds = [kind for kind in gguf.GGML_QUANT_SIZES if kind.name not in ("Q8_1", "Q8_K")]  # those hold activations
    sizes = [gguf.GGML_QUANT_SIZES[kind] for kind in kinds]
    entries = [Entry(k.name, (2, n), k.value, bytes(2 * size)) for k, (n, size) in zip(kinds, sizes, strict=True)]
    file = open_model_file(RawGguf(entries).write(tmp_path / "a.gguf"))
    assert [(t.type, t.size) for t in file.tensors.values()] == [(entry.name, len(entry.data)) for entry in entries]


def test_what_libggml_refuses_but_people_have_is_read(tmp_path):
    nested = struct.pack("<IIQ", ARRAY, ARRAY, 2) + (struct.pack("<IQ", STRING, 1) + text("x")) * 2
    entries = [
        Entry("scalar", (), 30, struct.pack("<H", 0x3FC0)),
        Entry("flag", (0,), 0, b""),
        Entry("long" * 50, (1, 1, 1, 1, 2), 0, struct.pack("<2f", 1, 2) + bytes(100)),  # a gap follows
        Entry("fork", (4,), 200, bytes(32)),
    ]
    file = open_model_file(RawGguf(entries, {"nested": nested}).write(tmp_path / "a.gguf"))
    assert file.metadata["nested"].read() == [["x"], ["x"]]
    assert [t.read().tolist() for t in file.tensors.values() if t.known] == [1.5, [], [[[[[1, 2]]]]]]
    assert (file.tensors["fork"].type, file.tensors["fork"].size) == ("id 200", 32)


def test_a_vocabulary_stays_in_the_file_until_it_is_read(tmp_path):
    tokens = [f"token {number}" for number in range(50_000)]
    value = struct.pack("<IIQ", ARRAY, STRING, len(tokens)) + b"".join(map(text, tokens))
    path = RawGguf([Entry("w", (1,), 0, bytes(4))], {"tokens": value}).write(tmp_path / "a.gguf")
    tracemalloc.start()
    file, peak = open_model_file(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(value) / 10
    assert file.metadata["tokens"].read() == tokens


@pytest.mark.parametrize("suffix", [".safetensors", ".SFT"])
def test_safetensors_of_any_dtype_and_shape_read_as_in_their_library(tmp_path, suffix):
    dtypes = [dtype for name, dtype in DTYPES.items() if not name.endswith("FNUZ")]
    weights = {str(dtype): torch.arange(1, 7).view(2, 3).to(dtype) for dtype in dtypes}
    weights |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3, dtype=torch.float16)}
    safetensors.torch.save_file(weights, path := tmp_path / f"a{suffix}", {"config": "{}"})
    file = open_model_file(path)
    assert file.strings == {"config": "{}"}
    torch.testing.assert_close(file.state_dict(), weights, rtol=0, atol=0)


def test_unaligned_safetensors_data_is_copied_to_aligned_memory(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode().ljust(101)
    (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", 101) + header + struct.pack("<2f", 1, 2))
    tensor = open_model_file(path).state_dict()["w"]
    assert tensor.tolist() == [1, 2]
    assert tensor.data_ptr() % 4 == 0


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ('{"w": {"dtype": "F32", "shape": [9], "data_offsets": [0, 36]}}', "incomplete.* 20 are missing"),
        ('{"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 16]}}', "'w' has 16 bytes"),
        ('{"w": {"dtype": "F32", "shape": [-4], "data_offsets": [0, 16]}}', "impossible dimensions"),
        ('{"w": {"dtype": "F32", "shape": [4], "data_offsets": [-8, 8]}}', "where 'w' is"),
        ('{"w": {"dtype": "Q8_0", "shape": [4], "data_offsets": [0, 16]}}', "unknown type"),
        ('{"w": {}, "w": {}}', "'w' twice"),
        ('{"w": ' + "[" * 100_000, "not valid JSON"),
        ('{"w": [' + "[]," * 1_000_000, "more than 1,500,000 values"),
        ("{}", "no tensors"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_safetensors_are_refused(tmp_path, header, cause):
    (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(16))
    with pytest.raises(ModelFileError, match=f"^a.safetensors .*{cause}"):
        open_model_file(path).state_dict()


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_of_a_split_gguf_opens_the_whole(tmp_path, small_first_shard):
    parts = write_split(tmp_path, small_first_shard=small_first_shard)
    assert len(parts) == 2 + small_first_shard
    for path in [*parts, tmp_path]:
        file = open_model_file(path)
        assert file.strings["general.architecture"] == "flux"
        torch.testing.assert_close(decoded(file), WEIGHTS | {"c.weight": WEIGHTS["c.weight"].view(6, 4)})


def test_files_that_llama_cpp_split_and_merged_again_open_whole(tmp_path):
    program = next(libggml.PREFIX.glob("**/bin/llama-gguf-split*"), None) or pytest.skip("llama.cpp is missing")
    expected = gguf_files.write(tmp_path / "whole.gguf", {name: w for name, w in WEIGHTS.items() if w.ndim < 5})
    first, merged = "part-00001-of-00003.gguf", "merged-00001-of-00003.gguf"
    for arguments in (["--split", "--split-max-tensors", "1", "whole.gguf", "part"], ["--merge", first, merged]):
        subprocess.run([program, *arguments], cwd=tmp_path, check=True, capture_output=True)
    for name in (first, merged):
        torch.testing.assert_close(decoded(open_model_file(tmp_path / name)), expected, rtol=0, atol=0)


def test_parts_in_the_wrong_order_are_refused(tmp_path):
    first, second = write_split(tmp_path)
    one, two = first.read_bytes(), second.read_bytes()
    first.write_bytes(two), second.write_bytes(one)
    with pytest.raises(ModelFileError, match="not from one model"):
        open_model_file(first)


@pytest.mark.parametrize("index", [False, True])
def test_sharded_safetensors_open_by_folder_index_or_any_shard(tmp_path, index):
    shards = write_shards(tmp_path, index)
    for path in [tmp_path, *tmp_path.iterdir()]:
        torch.testing.assert_close(decoded(open_model_file(path)), WEIGHTS)
    before = Identity.of(shards[0])
    shards[1].unlink()
    assert not before.is_current()
    for path in (tmp_path, shards[0]):
        with pytest.raises(ModelFileError, match=f"2 parts.*missing '{shards[1].name}'"):
            open_model_file(path)


def test_an_index_cannot_reach_outside_its_folder(tmp_path):
    safetensors.torch.save_file(WEIGHTS, tmp_path / "outside.safetensors")
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a.bias": "../outside.safetensors"}}')
    with pytest.raises(ModelFileError, match="its own folder"):
        open_model_file(folder)


def test_what_is_not_one_model_is_refused(tmp_path):
    with pytest.raises(ModelFileError, match="^gone.gguf cannot be opened"):
        open_model_file(tmp_path / "gone.gguf")
    with pytest.raises(ModelFileError, match="no GGUF or safetensors"):
        open_model_file(tmp_path)
    for name in ("a.gguf", "b.gguf"):
        gguf_files.write(tmp_path / name, WEIGHTS)
    with pytest.raises(ModelFileError, match="several models: 'a.gguf', 'b.gguf'"):
        open_model_file(tmp_path)


@posix_only
def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(path := tmp_path / "a.gguf")
    with pytest.raises(ModelFileError, match="not an ordinary file"):
        open_model_file(path)


@posix_only
def test_links_into_a_download_cache_find_their_parts(tmp_path):
    for number, path in enumerate(parts := write_split(tmp_path)):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert open_model_file(parts[1]).tensors.keys() == WEIGHTS.keys()


def test_each_tensor_is_a_view_with_its_own_storage_in_any_mapping(tmp_path):
    gguf_files.write(path := tmp_path / "a.gguf", WEIGHTS)
    other = np.fromfile(path, np.uint8)
    for tensor in open_model_file(path).tensors.values():
        for buffer in (np.frombuffer(tensor.part.data, np.uint8), other):
            raw = tensor.raw(other if buffer is other else None)
            assert raw.data_ptr() == buffer.ctypes.data + tensor.offset
            assert (raw.storage_offset(), raw.untyped_storage().nbytes()) == (0, tensor.size)


def test_the_file_closes_with_its_last_tensor(tmp_path):
    expected = gguf_files.write(path := tmp_path / "a.gguf", WEIGHTS)
    gc.disable()  # no waiting for a collection: on Windows an open file cannot be replaced
    try:
        file = open_model_file(path)
        mapping, descriptor = weakref.ref(file.parts[0].data), file.parts[0]._file.fileno()
        weight = file.state_dict()["a.weight"]
        del file
        assert weight.dequantize().equal(expected["a.weight"])
        assert mapping() is not None
        del weight
        assert mapping() is None
        with pytest.raises(OSError):
            os.fstat(descriptor)
    finally:
        gc.enable()


@posix_only
@pytest.mark.parametrize("change", ["overwritten", "truncated", "moved and truncated", "replaced", "deleted"])
def test_only_a_change_to_the_mapped_bytes_is_an_error(tmp_path, change):
    expected = gguf_files.write(path := tmp_path / "a.gguf", WEIGHTS)
    os.utime(path, (1, 1))
    file, before = open_model_file(path), Identity.of(path)
    bias, check = file.tensors["a.bias"].read(), file.parts[0].require_unchanged
    del file
    check()
    if change in ("replaced", "deleted"):
        path.unlink()
        if change == "replaced":
            path.write_bytes(b"other")
        check()
        assert bias.equal(expected["a.bias"])
    else:
        target = path.rename(tmp_path / "b.gguf") if "moved" in change else path
        target.write_bytes(bytes(target.stat().st_size if change == "overwritten" else 0))
        with pytest.raises(ModelFileError, match="^a.gguf changed on disk"):
            check()
    assert not before.is_current()


def padded(rows, columns):
    return torch.nn.functional.pad(noise(rows, columns), (0, 256 - columns, 0, 512 - rows))


@pytest.mark.parametrize("zero_tensors_after", [0, 2])
@pytest.mark.parametrize("qtype", ["F32", "F16", "Q8_0"])
@pytest.mark.parametrize(
    "last",
    [[padded(0, 0)] * 3, [padded(100, 256)], [padded(100, 128)], [torch.eye(512, 256)], [padded(512, 256).triu()]],
    ids=["zero tensors", "zero rows", "zero rows and columns", "identity", "triangle"],
)
def test_a_models_own_zeros_are_not_taken_for_an_unfinished_download(tmp_path, qtype, last, zero_tensors_after):
    tensors = [noise(512, 256), *last, *[padded(0, 0)] * zero_tensors_after]
    gguf_files.write(path := tmp_path / "a.gguf", {f"{n}.weight": tensor for n, tensor in enumerate(tensors)}, qtype)
    holes.refuse_unfinished(open_model_file(path), thorough=True)


@pytest.mark.parametrize("rows_with_values", [0, 100, 511])
@pytest.mark.parametrize("qtype", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_1", "IQ4_XS"])
def test_zeros_that_we_encoded_are_not_taken_for_an_unfinished_download(tmp_path, monkeypatch, qtype, rows_with_values):
    """Some of their blocks are zero bytes but for the sign of a scale."""
    monkeypatch.setattr(gguf_files, "encode", lambda rows, name, _: (encode(rows, FORMATS[name]), rows))
    weights = {"ours": padded(rows_with_values, 256), "a": padded(0, 0), "b": padded(0, 0)}
    gguf_files.write(path := tmp_path / "a.gguf", weights, lambda name, _: qtype if name == "ours" else "F16")
    holes.refuse_unfinished(open_model_file(path), thorough=True)


def ending_in_a_zero_byte():
    weight = padded(100, 256)
    weight[99, -1] = 0
    return weight


@pytest.mark.parametrize(
    "tensors",
    [[ending_in_a_zero_byte(), padded(0, 0), padded(0, 0)], [padded(40, 256)[:, :72].contiguous()]],
    ids=["before zero rows", "blocks that cross rows"],
)
def test_zero_rows_need_not_start_where_a_rows_bytes_do(tmp_path, tensors):
    weights = {f"{n}.weight": tensor for n, tensor in enumerate([noise(512, 256), *tensors])}
    gguf_files.write(path := tmp_path / "a.gguf", weights, lambda *_: "Q8_0")
    holes.refuse_unfinished(open_model_file(path), thorough=True)


def test_a_branched_weights_padding_is_told_from_an_unfinished_download(tmp_path):
    parts = torch.nn.functional.pad(torch.full((64 * 1000,), -1, dtype=torch.int32), (0, 64)).view(64, -1)
    zeros = {name: torch.zeros(8192, dtype=torch.int32) for name in "bc"}
    safetensors.torch.save_file({"a": parts} | zeros, path := tmp_path / "a.safetensors")
    holes.refuse_unfinished(open_model_file(path), thorough=True)

    parts[-1] = 0
    safetensors.torch.save_file({"a": parts} | zeros, torn := tmp_path / "torn.safetensors")
    with pytest.raises(ModelFileError, match="only zeros"):
        open_model_file(torn)


@pytest.mark.parametrize(("rows", "tensors_after"), [(20, 8), (20.3, 0)], ids=["at a row", "within a block"])
def test_a_download_of_large_blocks_is_seen_to_be_unfinished(tmp_path, rows, tensors_after):
    weights = {f"{n}.weight": noise(64, 2048) for n in range(1 + tensors_after)}
    gguf_files.write(path := tmp_path / "a.gguf", weights, "Q4_K")
    stop = open_model_file(path).tensors["0.weight"].offset + int(rows * FORMATS["Q4_K"].bytes_for(2048))
    whole = path.read_bytes()
    (torn := tmp_path / "torn.gguf").write_bytes(whole[:stop].ljust(len(whole), b"\0"))
    with pytest.raises(ModelFileError, match="only zeros"):
        open_model_file(torn)


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_a_download_is_seen_to_be_unfinished_nearly_wherever_it_stopped(tmp_path, suffix):
    weights = {f"{n}.{leaf}": noise(*shape) for n in range(6) for leaf, shape in (("a", (64,)), ("b", (64, 2048)))}
    path = tmp_path / f"a{suffix}"
    gguf_files.write(path, weights) if suffix == ".gguf" else safetensors.torch.save_file(weights, path)
    whole, seen = path.read_bytes(), 0
    for stop in random.Random(0).sample(range(4096, len(whole) - 16384), 100):
        path.write_bytes(whole[:stop].ljust(len(whole), b"\0"))
        try:
            open_model_file(path)
        except ModelFileError as error:
            seen += "only zeros" in str(error)
    assert seen >= 99  # zeros from the very end of a row could be the model's own


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, way = rng.randrange(len(data) + 1), rng.randrange(6)
        if way == 0:
            data[at : at + 1] = rng.randbytes(1)
        elif way == 1:
            data[at : at + 1] = bytes([rng.choice(b'\0\1\2\x08\x09\x0c\x1e\xff-19e.",[]{}')])
        elif way == 2:
            data[at : at + 8] = struct.pack("<Q", (1 << rng.randrange(64)) - rng.randrange(2))
        elif way == 3:
            data[at:at] = data[max(at - rng.randrange(64), 0) : at]
        else:
            del data[at : at + rng.randrange(16) if way == 4 else None]
    return data


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_fuzzed_headers_give_a_file_or_an_error_in_little_memory(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    if suffix == ".gguf":
        write_every_value(path)
    else:
        weights = {"a.weight": noise(1, 2).to(torch.float8_e4m3fn), "b": torch.tensor(1), "c": torch.zeros(0, 2)}
        safetensors.torch.save_file(weights, path, {"_quantization_metadata": '{"layers": {"a": {"format": "x"}}}'})
    seed, rng, opened = path.read_bytes(), random.Random(0), 0
    inspection.describe(open_model_file(path))
    tracemalloc.start()
    try:
        for _ in range(FUZZ_CASES):
            path.unlink()
            path.write_bytes(mutated(seed, rng))
            try:
                file = open_model_file(path)
                opened += 1
                json.dumps(found := inspection.describe(file), allow_nan=False)
                inspection.as_text(found)
                file.state_dict()
            except ModelFileError as error:
                assert str(error).startswith(path.name)
            file = None
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert FUZZ_CASES / 200 < opened < FUZZ_CASES / 2
