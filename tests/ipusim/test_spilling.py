import os
import sys

import numpy as np
import psutil
import pytest

from ipusim.spilling import copy_to_disk, page_out


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the pages")
def test_an_array_that_is_paged_out_leaves_resident_memory_and_keeps_what_was_written(tmp_path):
    on_disk, in_memory = copy_to_disk(np.zeros(1 << 23, np.float32), tmp_path), np.ones(1 << 20)
    on_disk += 3
    before = psutil.Process().memory_info().rss
    page_out(on_disk)
    page_out(in_memory)
    assert before - psutil.Process().memory_info().rss > on_disk.nbytes // 2
    assert (on_disk == 3).all() and in_memory.all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_each_process_has_its_own_array(tmp_path):
    written, dropped = (copy_to_disk(np.ones(1 << 16), tmp_path) for _ in range(2))
    wait, go = os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        is_unchanged = (written == 1).all() and (dropped == 1).all()
        written[:] = 3
        os._exit(0 if is_unchanged else 1)
    written[:] = 2
    page_out(written)
    del dropped
    later = copy_to_disk(np.full(1 << 16, 4.0), tmp_path)
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert (written == 2).all() and (later == 4).all()
