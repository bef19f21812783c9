"""A rank's peak private memory against its share of the weights, and models that exceed a rank's limit.

`python -m benchmarks.memory [CASE ...]` runs some of the cases. The large ones take 12 GB of memory and 35 GB of disk.
"""

import hashlib
import resource
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import poprep
from benchmarks.memory_models import Model, train_save_restore, train_through_onnx
from benchmarks.sizes import cases, is_tiny
from benchmarks.targets import missed, report
from poprep.testing import run_on_ranks

MB, GB = 2**20, 2**30


@contextmanager
def written(kind, layers, width, folder="."):
    """The working directory is the default, because a temporary one is often in memory."""
    if is_tiny():
        layers, width = 2, 32
    with tempfile.TemporaryDirectory(dir=folder) as name:
        model = Model(kind, layers, width, Path(name).resolve())
        model.write()
        model.clear()
        yield model


def measure(model, ranks, launcher="mpirun", work=train_save_restore, env=None):
    """Return each phase's peak on the worst rank, and a digest of the outputs and the saved weights.

    Each rank calls `work`, which does `train_save_restore`.
    """
    options = {"replicas": 8} if launcher == "poprun" else {}
    model.clear()
    results = run_on_ranks(work, ranks, model, launcher=launcher, env=env, timeout=3600, **options)
    (outputs,) = {digest for _, digest in results}
    digest, path = hashlib.sha256(outputs.encode()), model.folder / "state.h5"
    with poprep.read_checkpoint(path) as saved:
        for layer in range(model.layers):
            digest.update(saved[f"w{layer}"])
    path.unlink()
    return {phase: max(peaks[phase] for peaks, _ in results) for phase in results[0][0]}, digest.hexdigest()


def limited(model, limit):
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    return train_save_restore(model)


def shares(kind, layers, width, jobs):
    with written(kind, layers, width) as model:
        digests = set()
        for launcher, ranks in cases(jobs):
            peaks, digest = measure(model, ranks, launcher)
            digests.add(digest)
            print(f"  {kind}, {model.size / MB:,.0f} MB, {launcher} with {ranks} rank{'s' * (ranks > 1)}")
            _report_peaks(peaks, model.size / ranks)
        assert len(digests) == 1, "These jobs give different results."


def through_onnx(layers):
    with written("popart", layers, 2048) as model:
        ((peaks, _),) = run_on_ranks(train_through_onnx, 1, model, timeout=3600)
        print(f"  ONNX with external data, {model.size / MB:,.0f} MB, saved by modelToHost")
        _report_peaks(peaks, model.size)


def _report_peaks(peaks, share):
    for phase, peak in peaks.items():
        report(f"  {phase}", peak / MB, at_most=round(1.3 * share / MB + 200), unit="MB")


def under_a_limit(kind, layers, ranks, limit, in_files=False):
    with written(kind, layers, 2048) as model:
        env = {"POPREP_REMOTE_FOLDER": model.folder} if in_files else {}
        peaks, digest = measure(model, ranks, work=partial(limited, limit=int(limit * GB)), env=env)
        label = f"{kind}, {model.size / GB:g} GB on {ranks} x {limit:g} GB: peak of a rank"
        report(label, max(peaks.values()) / GB, at_most=limit, unit="GB")
        assert digest == measure(model, 1)[1], "A run without the limit gives another result."


JOBS = [("mpirun", 1), ("mpirun", 4), ("poprun", 4)]
CASES = {
    "popxl": lambda: shares("popxl", 48, 1024, JOBS),
    "popart": lambda: shares("popart", 48, 1024, JOBS),
    "large-popxl": lambda: shares("popxl", 120, 2048, JOBS[:2]),
    "large-popart": lambda: shares("popart", 120, 2048, JOBS[:2]),
    "onnx": lambda: through_onnx(36),
    "limited": lambda: under_a_limit("popxl", 96, ranks=4, limit=2.5),
    "phased": lambda: under_a_limit("phased", 128, ranks=1, limit=2, in_files=True),
}


def main(names=CASES):
    if sys.platform != "linux":
        print("  skipped: only Linux tells private memory from mapped files")
        return
    for name in names:
        CASES[name]()


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"No case is named {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")
    main(sys.argv[1:] or CASES)
    sys.exit(bool(missed))
