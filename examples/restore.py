"""Train, get killed, and resume on another layout.

python examples/restore.py    # the whole story, in three child jobs
mpirun -n 2 python examples/restore.py --folder run --replicas 4    # one job: kill it, and start it again
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import popart
import poprep
from poprep_launch.mpiexec import find_mpiexec

BATCH, FEATURES, HIDDEN = 64, 16, 32
SAVE_EVERY = 10


def make_session(replicas):
    rng, builder = np.random.default_rng(0), popart.Builder()
    x = builder.addInputTensor("FLOAT", [BATCH // replicas, FEATURES], "x")
    labels = builder.addInputTensor("INT32", [BATCH // replicas], "labels")
    w1 = builder.addInitializedInputTensor(rng.standard_normal((FEATURES, HIDDEN), np.float32) / 4, "w1")
    w2 = builder.addInitializedInputTensor(rng.standard_normal((HIDDEN, 4), np.float32) / 4, "w2")
    (hidden,) = builder.aiOnnx.dropout([builder.aiOnnx.relu([builder.aiOnnx.matmul([x, w1])])], 1, ratio=0.1)
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([builder.aiOnnx.matmul([hidden, w2])]), labels])

    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, replicas
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    state = options.optimizerStateTensorLocationSettings
    state.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    state.minElementsForReplicatedTensorSharding = 1
    session = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(1, [loss]),
        loss=loss,
        optimizer=popart.Adam({"defaultLearningRate": (0.02, True)}),
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(replicas),
        userOptions=options,
    )
    session.prepareDevice()
    session.setRandomSeed(0)
    session.weightsFromHost()
    return session, loss


def say(text):
    if poprep.rank() == 0:
        print(text, flush=True)


def train(folder, replicas, steps, die_at):
    session, loss = make_session(replicas)
    np.random.seed(1)
    manager = poprep.CheckpointManager(folder)
    extras = {"random": poprep.host_random_state}  # The batches carry on where they were, too.
    done, _ = manager.restore(session, extras=extras) or (0, None)
    if done:
        say(f"resumed from step {done} on {replicas} replicas")
    anchors = session.initAnchorArrays()
    for step in range(done + 1, steps + 1):
        x = np.random.standard_normal((BATCH, FEATURES)).astype(np.float32)
        session.run(popart.PyStepIO({"x": x, "labels": x[:, :4].argmax(1).astype(np.int32)}, anchors))
        if step == die_at:
            say(f"killed at step {step}")
            os.kill(os.getpid(), signal.SIGKILL)
        if step % SAVE_EVERY == 0 or step == steps:
            manager.save(session, step, extras=extras)
            say(f"step {step}: loss {anchors[loss].mean():.4f}")


def tell_story():
    mpiexec = find_mpiexec(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, __file__, "--folder", folder]
        say("== 4 replicas in one process")
        subprocess.run([*job, "--replicas=4", "--die-at=25"])
        say("== the same 4 replicas on 2 MPI ranks, which carry on with the same bits")
        on_ranks = [*mpiexec.command(2), *job, "--replicas=4", "--steps=40"]
        subprocess.run(on_ranks, env=os.environ | mpiexec.variables, check=True)
        say("== 8 replicas, over which Adam's state is sharded anew")
        subprocess.run([*job, "--replicas=8"], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="run one job, which keeps its checkpoints here")
    parser.add_argument("--replicas", type=int, default=4, choices=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--die-at", type=int, metavar="STEP", help="get SIGKILL at this step")
    arguments = parser.parse_args()
    if arguments.folder:
        train(arguments.folder, arguments.replicas, arguments.steps, arguments.die_at)
    else:
        tell_story()


if __name__ == "__main__":
    main()
