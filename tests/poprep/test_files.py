import pytest

from ipusim.errors import popart_exception
from poprep.files import replacing


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = tmp_path / "file"
    file.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(file) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(file, "old")]


def test_links_and_permissions_survive(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o640)
    link.symlink_to(file)
    with replacing(link) as temporary:
        temporary.write_text("new")
    assert (link.is_symlink(), file.read_text(), file.stat().st_mode & 0o777) == (True, "new", 0o640)


def test_a_folder_is_refused_by_name(tmp_path):
    with pytest.raises(popart_exception, match=f"{tmp_path.name}.*Is a directory"), replacing(tmp_path) as temporary:
        temporary.write_text("new")
