import pytest

from ipusim.devices import BOW, C600, MK1, MK2, SOURCES, Placement, UnsuitableSystem, default_system, find_system
from poprep_collectives import Grouping


@pytest.mark.parametrize(("chip", "megabytes"), [(MK1, 304), (MK2, 897), (BOW, 897), (C600, 897)])
def test_a_chip_s_figures_agree_with_each_other(chip, megabytes):
    assert chip.memory_bytes == megabytes << 20
    per_cycle = 64 if chip is MK1 else 128
    assert chip.float16_flops == pytest.approx(chip.tiles * chip.clock_hz * per_cycle, rel=0.01)
    assert chip.float32_flops == pytest.approx(chip.float16_flops / 4, rel=0.01)
    assert chip.sources and set(chip.sources) <= SOURCES.keys()


@pytest.mark.parametrize(
    ("typed", "name", "chip", "ipus"),
    [
        ("bow-pod64", "bow-pod64", BOW, 64),
        (" Bow Pod256\n", "bow-pod256", BOW, 256),
        ("IPU-POD16", "ipu-pod16", MK2, 16),
        ("pod_128", "ipu-pod128", MK2, 128),
        ("mk2", "ipu-pod64", MK2, 64),
        ("C600", "c600x8", C600, 8),
        ("c600x2", "c600x2", C600, 2),
        ("mk1", "mk1x16", MK1, 16),
    ],
)
def test_systems_by_name(typed, name, chip, ipus):
    system = find_system(typed)
    assert (system.name, system.chip, system.ipus) == (name, chip, ipus)


@pytest.mark.parametrize("name", ["", "h100", "bow-pod48", "bow-pod0", "c600x16", 64])
def test_unknown_systems(name):
    with pytest.raises(UnsuitableSystem, match=r"Unknown system .* bow-pod64"):
        find_system(name)


def test_the_default_system_fits_the_job():
    systems = [default_system(1), default_system(65), default_system(4, "ipu21"), default_system(1, "cpu")]
    assert [system.name for system in systems] == ["bow-pod64", "bow-pod128", "c600x8", "bow-pod64"]


def test_replicas_map_to_ipus_and_ipus_to_ranks():
    placement = Placement(find_system("bow-pod128"), replicas=32, ipus_per_replica=3, ranks=4)
    assert (placement.occupied, placement.stride) == (128, 4)
    assert [placement.rank_of(ipu) for ipu in (0, 31, 32, 127)] == [0, 0, 1, 3]
    assert (placement.link(0, 63), placement.link(63, 64)) == ("ipu-link", "gw-link")
    groupings = [Grouping.strided(32, 1, 16), Grouping.strided(32), Grouping.strided(32, 16)]
    assert list(map(placement.domains_spanned, groupings)) == [1, 2, 2]
