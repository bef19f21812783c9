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
