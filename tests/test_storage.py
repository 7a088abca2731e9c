import os
import stat
import subprocess
import sys

import pytest

from ulpscope import InputError
from ulpscope.storage import write_whole


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_link_is_followed_and_the_files_mode_is_kept(tmp_path, mode):
    link, file = tmp_path / "link", tmp_path / "file"
    link.symlink_to("file")
    write_whole(link, "old", "report")
    file.chmod(mode)
    write_whole(link, "new", "report", mode=0o400)

    assert (link.is_symlink(), file.read_text()) == (True, "new")
    assert stat.S_IMODE(file.stat().st_mode) == mode
    assert len(list(tmp_path.iterdir())) == 2


def test_a_read_only_file_or_a_folder_is_refused(tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(0o444)
    with pytest.raises(InputError, match="file: the file is read-only"):
        write_whole(file, "new", "report")
    with pytest.raises(InputError, match="directory"):
        write_whole(tmp_path, "new", "report")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "text", "report")
        assert (reader.read(), pipe.is_fifo()) == ("text", True)


def test_standard_output_keeps_what_was_printed_to_it(tmp_path):
    (link := tmp_path / "stdout").symlink_to("/dev/fd/1")
    script = (
        "import pathlib, sys; from ulpscope.storage import write_whole\n"
        "print(1); write_whole(pathlib.Path(sys.argv[1]), '2', 'report'); print(3)"
    )
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", script, link], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "1\n23\n"
