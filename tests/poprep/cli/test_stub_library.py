import ctypes

import pytest

from poprep.cli import main


def test_the_libraries_load_and_have_no_symbols(tmp_path):
    paths = [tmp_path / "build dir" / "ops.so", tmp_path / "other.so"]
    assert main(["stub-library", *map(str, paths)]) == 0
    for path in paths:
        with pytest.raises(AttributeError, match="undefined symbol"):
            ctypes.CDLL(str(path))["main"]


def test_a_file_that_exists_is_kept(tmp_path, capsys):
    (path := tmp_path / "ops.so").write_bytes(b"built with the SDK")
    assert main(["stub-library", str(path)]) == 0
    assert path.read_bytes() == b"built with the SDK" and "left as it is" in capsys.readouterr().out


def test_a_folder_is_refused_before_anything_is_written(tmp_path, capsys):
    assert main(["stub-library", str(tmp_path / "ops.so"), str(tmp_path)]) == 2
    assert "is a folder" in capsys.readouterr().err and not list(tmp_path.iterdir())
