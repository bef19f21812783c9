"""Writing checkpoints without a session, and reading the other formats."""

import enum
import itertools
import json
import os
import tracemalloc
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import poprep
from ipusim.errors import popart_exception
from poprep.checkpoints.formats.safetensors_file import write_as_safetensors
from poprep.checkpoints.interchange import open_tensors, write_checkpoint
from poprep.files.container import pieces
from poprep.files.container.checksums import joined_crc32
from poprep.files.dtypes import cast, is_finite
from tests.poprep.checkpoints.sessions import as_bytes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


def test_checksums_of_pieces_join_to_that_of_the_whole(rng):
    pieces = [rng.bytes(size) for size in (0, 1, 7, 0, 65536, 100_003)]
    assert joined_crc32((zlib.crc32(x), len(x)) for x in pieces) == zlib.crc32(b"".join(pieces))


def test_a_lazy_mapping_is_read_once_and_one_tensor_at_a_time(path):
    made = []

    class Lazy(Mapping):
        def __getitem__(self, name):
            assert not any(earlier() is not None for earlier in made)
            made.append(weakref.ref(array := np.full((2, 3), ord(name), np.float32)))
            return array

        def __iter__(self):
            return iter("abc")

        def __len__(self):
            return 3

    write_checkpoint(path, Lazy(), {"step": 1})
    file = poprep.read_checkpoint(path)
    assert (len(made), file.metadata, [file[name][1, 2] for name in file]) == (3, {"step": 1}, [97, 98, 99])


def test_bfloat16_and_other_layouts_are_stored_for_plain_h5py(path):
    tensors = {"half": np.array([1.5, -3e38], ml_dtypes.bfloat16), "swapped": np.arange(6, dtype=">i4").reshape(2, 3).T}
    write_checkpoint(path, tensors | {"list": [1.0, 2.0]})
    assert as_bytes(poprep.read_checkpoint(path))["half"] == as_bytes(tensors)["half"]
    with h5py.File(path) as file:
        assert file["variables/half"][...].view(ml_dtypes.bfloat16).tolist() == tensors["half"].tolist()
        assert file["variables/swapped"][...].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a": np.ma.array([1], mask=[True])}, "mask would be lost"),
        ({"model": {"a": np.ones(1)}}, "'model' is a mapping"),
        ({"a": None}, "'a', of type NoneType"),
        ({"a": [[1], [1, 2]]}, "Cannot make an array of the tensor 'a'"),
        ({1: np.ones(1)}, "name must be text"),
    ],
)
def test_what_is_no_tensor_is_refused_by_name(path, tensors, message):
    with pytest.raises(popart_exception, match=message):
        write_checkpoint(path, tensors)
    assert not os.listdir(path.parent)


def test_metadata_takes_enums_paths_and_array_likes(path):
    class Rate(float):
        pass

    class State:
        def __array__(self, dtype=None, copy=None):
            return np.arange(3, dtype=np.uint8)

    level, split = enum.IntEnum("Level", ["LOW"]).LOW, enum.Enum("Split", {"TRAIN": "train"}, type=str).TRAIN
    write_checkpoint(path, {}, {split: [level, split, Rate("inf")], "data": Path("a/b"), "rng": State()})
    expected = {"train": [1, "train", float("inf")], "data": Path("a/b"), "rng": np.arange(3, dtype=np.uint8)}
    assert repr(poprep.read_checkpoint(path).metadata) == repr(expected)


def test_metadata_that_cannot_come_back_is_refused(path):
    loop = []
    loop.append(loop)
    for value, message in [(np.ma.array([1]), "mask"), (np.ma.masked, "mask"), (loop, "contains itself")]:
        with pytest.raises(popart_exception, match=message):
            write_checkpoint(path, {}, {"key": value})


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (np.array([65519.0, 1e-10, -np.inf]), np.float16, [65504, 0, -np.inf]),
        (np.array([1.5], ml_dtypes.bfloat16), np.float16, [1.5]),
        (np.array([-(2**31), 2**31 - 1]), np.int32, [-(2**31), 2**31 - 1]),
        (np.float32([0, 1]), np.bool_, [False, True]),
        (np.array([65520.0]), np.float16, None),
        (np.array([1e5], ml_dtypes.bfloat16), np.float16, None),
        (np.array([70_000]), np.float16, None),
        (np.float32([np.inf]), ml_dtypes.float8_e4m3fnuz, None),
        (np.float32([300]), ml_dtypes.float8_e4m3fnuz, None),
        (np.array([2**31]), np.int32, None),
        (np.array([2.0**63]), np.int64, None),
        (np.array(-1), np.uint64, None),
        (np.array([0.5]), np.int32, None),
        (np.array([np.nan]), np.int32, None),
    ],
)
def test_a_cast_rounds_floats_and_refuses_any_other_change(values, dtype, expected):
    if expected is None:
        with pytest.raises(popart_exception, match="Cannot cast 'w'"):
            cast(values, np.dtype(dtype), "w")
    else:
        assert as_bytes({"w": cast(values, np.dtype(dtype), "w")}) == as_bytes({"w": np.array(expected, dtype)})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2fnuz])
def test_non_finite_values_are_found_in_every_format(dtype):
    lowest = ml_dtypes.finfo(dtype).min
    assert [is_finite(np.array([1, x], dtype)) for x in (lowest, np.nan, -np.inf)] == [True, False, False]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_byte_of_an_npz_is_noticed_or_harmless(tmp_path, save):
    tensors, path = {"a": np.arange(5, dtype=np.float32), "b": np.eye(2, order="F")}, tmp_path / "a.npz"
    save(path, **tensors)
    sound, noticed = path.read_bytes(), 0
    for offset in range(len(sound)):
        path.write_bytes(sound[:offset] + bytes([sound[offset] ^ 0x10]) + sound[offset + 1 :])
        try:
            with open_tensors(path) as source:
                source.scan(0, 1)
                assert as_bytes(source) == as_bytes(tensors), offset
        except poprep.DamagedFileError:
            noticed += 1
    assert noticed > len(sound) / 2


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.safetensors.index.json", "a.onnx", "a.h5"])
def test_junk_of_any_format_is_a_damaged_file(tmp_path, name):
    for junk in (b"", b"\xff" * 99):
        (tmp_path / name).write_bytes(junk)
        with pytest.raises(poprep.DamagedFileError, match=name):
            open_tensors(tmp_path / name)


def test_pickles_and_pointers_are_named(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"\x80\x04}.")
    (tmp_path / "a.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    for name, message in (("a.bin", "is a pickle file"), ("a.safetensors", "git lfs pull"), ("b.npz", "No such file")):
        with pytest.raises(popart_exception, match=message):
            open_tensors(tmp_path / name)


def test_safetensors_shards_are_written_and_read_through_their_index(tmp_path):
    tensors = {"a": np.arange(6.0).reshape(2, 3).T, "b": np.ones(2, ml_dtypes.bfloat16), "c": np.array(7, np.int8)}
    tensors["d"] = np.ones(3, ml_dtypes.float8_e4m3fn)
    index = tmp_path / "model.safetensors.index.json"
    write_as_safetensors(index, open_tensors(tensors), shard_bytes=50)
    first, second = (tmp_path / f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert sorted(tmp_path.iterdir()) == [first, second, index]
    assert json.loads(index.read_text())["weight_map"] == {"a": first.name} | dict.fromkeys("bcd", second.name)
    assert safetensors.numpy.load_file(first)["a"].tolist() == tensors["a"].tolist()
    assert first.stat().st_mode == index.stat().st_mode
    assert as_bytes(open_tensors(index)) == as_bytes(tensors)
    second.unlink()
    with pytest.raises(poprep.DamagedFileError, match=f"names the shard '{second.name}'"):
        open_tensors(index)


@pytest.mark.parametrize("piece_bytes", [2, 14, 64])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_any_part_of_a_safetensors_tensor_can_be_read(tmp_path, monkeypatch, dtype, piece_bytes):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
    whole = np.arange(36).astype(dtype)
    safetensors.numpy.save_file({"w": whole.reshape(3, 1, 4, 3)}, tmp_path / "w.safetensors")
    with open_tensors(tmp_path / "w.safetensors") as source:
        for start, end in itertools.combinations([0, 1, 3, 11, 12, 26, 36], 2):
            source.read_part("w", start, out := np.zeros(end - start, dtype))
            assert out.tolist() == whole[start:end].tolist()


def test_a_part_of_a_safetensors_tensor_takes_the_memory_of_a_few_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1 << 14)
    safetensors.numpy.save_file({"w": np.ones((2, 1 << 19), np.float32)}, tmp_path / "w.safetensors")
    with open_tensors(tmp_path / "w.safetensors") as source:
        out = np.zeros(1 << 19, np.float32)
        tracemalloc.start()
        source.read_part("w", 5, out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert out.all() and peak < out.nbytes / 8
