import os
from pathlib import Path

import pytest

from ipusim.errors import popart_exception
from poprep.files.atomic import replacing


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


@pytest.mark.parametrize("url", ["gs://bucket/file", Path("s3://bucket/file"), "file:///tmp/file"])
def test_a_url_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(popart_exception, match="is a URL"), replacing(url, make_folders=True) as temporary:
        temporary.write_text("new")
    assert not os.listdir()


def test_a_tilde_is_expanded_and_a_colon_is_no_url(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    os.mkdir("run:")
    for name in ("~/a", "12:30/b", "run:/c"):
        with replacing(name, make_folders=True) as temporary:
            temporary.write_text("new")
    assert sorted(map(str, Path().rglob("[abc]"))) == ["12:30/b", "a", "run:/c"]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    with pytest.raises(popart_exception, match="a pipe"), replacing(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert pipe.is_fifo()


def test_a_dead_writers_files_go_but_a_live_ones_stay(tmp_path):
    names = [".file.00000000.partial", ".old.00000000.partial", ".recent.00000000.partial", ".mine.partial"]
    for name in names:
        (tmp_path / name).touch()
    (tmp_path / ".file.00000000.scratch" / "part").mkdir(parents=True)
    with replacing(tmp_path / "file") as first:
        first.write_text("first")
        for idle in (first, tmp_path / names[1], tmp_path / names[3]):
            os.utime(idle, (0, 0))
        with replacing(tmp_path / "file") as second:
            second.write_text("second")
    assert (tmp_path / "file").read_text() == "first"
    assert sorted(os.listdir(tmp_path)) == [names[3], names[2], "file"]


def test_a_private_files_replacement_is_private_from_the_start(tmp_path):
    (file := tmp_path / "file").touch(0o600)
    for target, like in ((file, None), (tmp_path / "new", file)):
        with replacing(target, like=like) as temporary:
            assert temporary.stat().st_mode & 0o777 == 0o600
        assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file to any group.")
@pytest.mark.parametrize("is_member", [True, False])
def test_a_groups_rights_do_not_pass_to_another_group(tmp_path, monkeypatch, is_member):
    def refuse(*arguments):
        raise PermissionError

    (file := tmp_path / "file").touch(0o640)
    os.chown(file, -1, 12345)
    if not is_member:
        monkeypatch.setattr(os, "chown", refuse)
    with replacing(file) as temporary:
        temporary.write_text("new")
    assert (file.stat().st_gid, file.stat().st_mode & 0o777) == ((12345, 0o640) if is_member else (os.getegid(), 0o600))
