"""An executable of any release stays readable: each name that it can hold is still known, or is in `codec.RENAMED`."""

import inspect
import json
import shutil
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import popart
import poprep
from ipusim.listing import listing
from poprep.session import codec
from poprep.session.executable_file import read_program
from tests.released import stored_names

KEPT = Path(__file__).parents[1] / "poprep/checkpoints/files/executable-v1.popef"

each_release = pytest.mark.parametrize("release", ["d3ec401", "e73242b"])


@each_release
def test_every_stored_class_can_be_made_from_its_released_fields(release):
    breaks = []
    for entry in stored_names.released(release)["classes"]:
        name, *keys = entry.replace("(", " ").replace(",", " ").rstrip(")").split()
        try:
            kind, keys = codec.resolve(name, keys)
            inspect.signature(kind).bind(**dict.fromkeys(keys))
        except (popart.popart_exception, TypeError) as error:
            breaks.append(f"{entry}: {error}")
    assert breaks == [], "A new field needs a default, and a new name a row in codec.RENAMED."


@each_release
@pytest.mark.parametrize("section", ["operators", "roles", "entries"])
def test_stored_texts_keep_their_spelling(release, section):
    assert set(stored_names.released(release)[section]) <= set(stored_names.current()[section])


def edited(tmp_path, dataset, replacements):
    """Return a copy of the kept executable as another release might have written it, with correct checksums."""
    path = shutil.copy(KEPT, tmp_path)
    with h5py.File(path, "r+") as file:
        texts = {name: file.pop(name)[...].tobytes() for name in ("program", "manifest")}
        for old, new in replacements.items():
            assert old.encode() in texts[dataset]
            texts[dataset] = texts[dataset].replace(old.encode(), new.encode())
        manifest = json.loads(texts["manifest"])
        manifest["datasets"]["program"].update(shape=[len(texts["program"])], crc32=zlib.crc32(texts["program"]))
        texts["manifest"] = json.dumps(manifest).encode()
        for name, text in texts.items():
            file.create_dataset(name, data=np.frombuffer(text, np.uint8)).attrs["crc32"] = zlib.crc32(text)
    return path


def test_a_renamed_class_and_field_are_found_through_the_table(tmp_path, monkeypatch):
    path = edited(tmp_path, "program", {'"op:Reshape",{"shape"': '"op:View",{"dims"'})
    with pytest.raises(popart.popart_exception, match="View is not defined"):
        read_program(path)
    monkeypatch.setattr(codec, "RENAMED", codec.RENAMED | {"op:View": "op:Reshape", "op:View.dims": "shape"})
    assert [line for line, _ in listing(read_program(path))] == [line for line, _ in listing(read_program(KEPT))]


@pytest.mark.parametrize(
    ("dataset", "old", "new", "named"),
    [
        ("program", '"op:Reshape"', '"op:Novel"', "Novel"),
        ("program", '["Numerics",', '["Novel",', "Novel"),
        ("program", '["Numerics",{', '["Numerics",{"novel":1,', "novel"),
        ("program", '"$dtype":"float32"', '"$dtype":"novel8"', "novel8"),
        ("program", '"$operator":"', '"$operator":"novel_', "novel_"),
        ("program", '"$tuple"', '"$novel"', "novel"),
        ("manifest", '"identity":{', '"identity":{"novel":1,', "novel"),
    ],
)
def test_an_intact_file_with_something_unknown_is_not_called_damaged(tmp_path, dataset, old, new, named):
    with pytest.raises(popart.popart_exception, match=named) as error:
        read_program(edited(tmp_path, dataset, {old: new}))
    assert not isinstance(error.value, poprep.DamagedFileError)
    assert "damaged" not in str(error.value)
