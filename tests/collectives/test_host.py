"""Limits on cores and memory, read from made-up cgroup trees."""

import os
import resource

import pytest

from poprep_collectives import cgroups, host
from poprep_collectives.launcher import Launch

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describe a host of 64 cores. `mounts` has (root, folder, type, options) for each cgroup file system."""
    top = tmp_path / "sys fs"

    def describe(membership, mounts, files, ranks=1):
        point = str(top).replace(" ", r"\040")
        lines = [
            f"30 1 0:9 {root} {point}/{at} rw shared:4 - {kind} none {options}" for root, at, kind, options in mounts
        ]
        (tmp_path / "mountinfo").write_text("\n".join(["20 1 8:1 / / rw - ext4 /dev/sda1 rw", *lines]))
        (tmp_path / "cgroup").write_text(membership)
        for name, value in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{value}\n")
        monkeypatch.setattr(host, "owning_launch", lambda: Launch("Hydra", 0, ranks, 0, ranks))

    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": GIB, "SC_PHYS_PAGES": 256}.get)
    monkeypatch.setattr(resource, "getrlimit", lambda which: (resource.RLIM_INFINITY,) * 2)
    return describe


V2 = [("/", "v2", "cgroup2", "rw")]


def memory(ranks=1):
    """The GiB that each of `ranks` may take."""
    return min(limit.size / limit.ranks for limit in host.memory_limits(ranks)) / GIB


def test_without_cgroups_ranks_share_the_host(machine):
    machine("", [], {}, ranks=4)
    assert (host.core_share(), memory(4)) == (16, 64)


def test_the_tightest_of_nested_v2_groups_binds(machine):
    files = {"v2/job/cpu.max": "250000 100000", "v2/job/step/cpu.max": "800000 100000"}
    files |= {"v2/job/memory.max": 16 * GIB, "v2/job/step/memory.max": 4 * GIB, "v2/other/memory.max": GIB}
    files |= {"v2/job/step/task/cpu.max": "max 100000", "v2/job/step/task/memory.max": "max"}
    machine("0::/job/step/task\n", V2, files)
    assert (host.core_share(), memory()) == (3, 4)


def test_v1_hierarchies_beside_an_empty_v2_one(machine):
    mounts = [*V2, ("/", "cpuset", "cgroup", "rw,cpuset"), ("/", "cpu", "cgroup", "rw,cpu,cpuacct")]
    files = {"cpu/a/cpu.cfs_quota_us": 100_000, "cpu/a/cpu.cfs_period_us": 50_000}
    files |= {"cpu/a/b/cpu.cfs_quota_us": -1, "cpu/a/b/cpu.cfs_period_us": 100_000}
    files |= {"mem/m/memory.limit_in_bytes": 3 * GIB, "mem/m/n:1/memory.limit_in_bytes": V1_UNLIMITED}
    machine(
        "5:cpu,cpuacct:/a/b\n4:memory:/m/n:1\n3:cpuset:/\n0::/\n", [*mounts, ("/", "mem", "cgroup", "memory")], files
    )
    assert (host.core_share(), memory()) == (2, 3)


def test_a_v1_container_sees_only_its_own_group_but_obeys_its_pods(machine):
    stat = f"cache 0\nhierarchical_memory_limit {2 * GIB}\nhierarchical_memsw_limit {GIB}"
    files = {"mem/memory.limit_in_bytes": V1_UNLIMITED, "mem/memory.stat": stat}
    machine("4:memory:/pod/box\n", [("/pod/box", "mem", "cgroup", "rw,memory")], files)
    assert memory() == 2


def test_a_mount_of_another_group_sets_no_limit(machine):
    machine("0::/mine\n", [("/theirs", "v2", "cgroup2", "rw")], {"v2/memory.max": GIB})
    assert memory() == 256


def test_ranks_share_a_groups_limits_only_if_they_are_in_it(machine):
    files = {f"v2/job/task{i}/cgroup.procs": 100 + i for i in range(4)}
    files |= {"v2/job/cpu.max": "1200000 100000", "v2/job/memory.max": 16 * GIB}
    files |= {"v2/job/task0/cpu.max": "400000 100000", "v2/job/task0/memory.max": 5 * GIB}
    machine("0::/job/task0\n", V2, files, ranks=4)
    assert (host.core_share(), memory(4)) == (3, 4)


@pytest.mark.parametrize(
    ("membership", "mounts", "name"),
    [
        ("0::/job\n", V2, "v2/job/cpuset.cpus.effective"),
        ("3:cpuset:/job\n", [("/", "sets", "cgroup", "rw,cpuset")], "sets/job/cpuset.effective_cpus"),
    ],
)
def test_unbound_ranks_share_their_groups_cores(machine, membership, mounts, name):
    machine(membership, mounts, {name: "0-7,16,32-34", f"{os.path.dirname(name)}/cgroup.procs": "1\n2\n3\n4"}, ranks=4)
    assert host.core_share() == 3


def test_a_small_quota_still_gives_one_thread(machine):
    machine("0::/\n", V2, {"v2/cpu.max": "10000 100000"}, ranks=128)
    assert host.core_share() == 1
