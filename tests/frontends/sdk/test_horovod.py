"""`horovod.popart`, and living beside a real Horovod. The tests of `horovod.torch` are with PopTorch's."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import horovod.popart as hvd
import popart
from poprep.testing import run_on_ranks
from tests.sources import ROOT


def test_every_rank_trains_from_the_roots_weights():
    def job():
        hvd.init()
        builder = popart.Builder()
        loss = builder.aiGraphcore.l1loss([builder.addInitializedInputTensor(np.float32([hvd.rank() + 5]))], 1.0)
        session = hvd.DistributedTrainingSession(
            fnModel=builder.getModelProto(),
            dataFlow=popart.DataFlow(1, [loss]),
            loss=loss,
            optimizer=popart.ConstSGD(1.0),
            deviceInfo=popart.DeviceManager().createCpuDevice(),
            enableEngineCaching=False,
        )
        session.prepareDevice()
        hvd.broadcast_weights(session, root_rank=1)
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({}, anchors))
        return hvd.rank(), hvd.size(), anchors[loss].item()

    assert run_on_ranks(job, 2) == [(0, 2, 6), (1, 2, 6)]


def test_the_optimizer_of_early_releases_names_its_replacement():
    with pytest.raises(NotImplementedError, match="configureSessionOptions"):
        hvd.DistributedOptimizer(None, None, None)


@pytest.mark.parametrize("folder", ["ours", "later"])
def test_an_installed_horovod_keeps_its_files_and_is_imported(folder, tmp_path):
    shutil.copytree(ROOT / "frontends/horovod", tmp_path / "ours/horovod")
    for package in ("horovod", "horovod/torch", "horovod/popart"):
        (tmp_path / folder / package).mkdir(parents=True, exist_ok=True)
        with (tmp_path / folder / package / "__init__.py").open("x") as file:
            file.write("print(__name__)")
    path = {"PYTHONPATH": f"{tmp_path / 'ours'}{os.pathsep}{tmp_path / 'later'}"}
    printed = subprocess.check_output([sys.executable, "-c", "import horovod.torch, horovod.popart"], env=path)
    assert printed.split() == [b"horovod", b"horovod.torch", b"horovod.popart"]


def test_importing_loads_nothing_heavy():
    program = "import gcipuinfo.commands, horovod.torch, libpvti, pva, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"numpy", "torch", "mpi4py"}.intersection(loaded) == set()
