"""Every environment variable of poprep's and of Graphcore's SDK, declared once. The manual's API page lists them.

They are here, in the lowest package, since every layer reads some. Those of MPI's launchers are in `launcher`.
"""

from __future__ import annotations

import math
import os
from typing import NamedTuple


class Setting(NamedTuple):
    """An environment variable, which is read at each use. Methods that check its value raise the caller's `error`."""

    name: str
    default: str = ""
    remedy: str = ""
    """What it can be set to, for a message."""

    @property
    def is_set(self) -> bool:
        return self.name in os.environ

    @property
    def text(self) -> str:
        """The value without spaces around it, or the default if it is unset or blank."""
        return os.environ.get(self.name, "").strip() or self.default

    def number(self, error: type[Exception], least: int = 0, most: float = math.inf) -> int:
        if not (self.text.isdecimal() and least <= int(self.text) <= most):
            bounds = f", at least {least}" if most == math.inf else f" from {least} to {most}"
            raise error(self.refusal(f"a whole number{bounds}"))
        return int(self.text)

    def is_on(self, error: type[Exception]) -> bool:
        if self.text not in ("0", "1"):
            raise error(self.refusal())
        return self.text == "1"

    def refusal(self, remedy: str = "") -> str:
        return f"{self.name} is {self.text!r}. Set it to {self.remedy or remedy}."


THREADS = Setting("POPREP_THREADS")
TIMEOUT = Setting("POPREP_TIMEOUT", remedy="a positive number of seconds, such as 1800")
SPREAD = Setting("POPREP_SPREAD", "1", "0 to keep sessions on their own rank, or to 1")
MEMORY_CHECK = Setting("POPREP_MEMORY_CHECK", "1", "0 to turn the check off, or to 1")
REMOTE_FOLDER = Setting("POPREP_REMOTE_FOLDER")
UNDO_MB = Setting("POPREP_UNDO_MB", "128", "a whole number of megabytes, or unset it")
TUNE_MALLOC = Setting("POPREP_TUNE_MALLOC", "1")
MPIEXEC = Setting("POPREP_MPIEXEC")
CHECK = Setting("POPREP_CHECK", remedy="sync, finite or sync,finite, or unset it")
CHECK_IGNORE = Setting("POPREP_CHECK_IGNORE")
TRACE = Setting("POPREP_TRACE_REQUEST")
REPORT = Setting("POPREP_REPORT")
REPORT_SYSTEM = Setting("POPREP_REPORT_SYSTEM")

POPART_CACHE_DIR = Setting("POPART_CACHE_DIR")
POPART_DOT_CHECKS = Setting("POPART_DOT_CHECKS")
POPART_IR_DUMP = Setting("POPART_IR_DUMP")
POPART_LOG_CONFIG = Setting("POPART_LOG_CONFIG")
POPART_LOG_DEST = Setting("POPART_LOG_DEST", "stderr")
POPART_LOG_FORMAT = Setting("POPART_LOG_FORMAT")
POPART_LOG_LEVEL = Setting("POPART_LOG_LEVEL", "WARN")
POPXL_CACHE_DIR = Setting("POPXL_CACHE_DIR")
POPXL_OFFLINE_DEVICE = Setting("POPXL_OFFLINE_DEVICE")
POPTORCH_CACHE_DIR = Setting("POPTORCH_CACHE_DIR")
POPTORCH_DEFAULT_OPTIONS = Setting("POPTORCH_DEFAULT_OPTIONS")
POPTORCH_IPU_MODEL = Setting("POPTORCH_IPU_MODEL")
POPTORCH_IPU_MODEL_VERSION = Setting("POPTORCH_IPU_MODEL_VERSION", "ipu2")
POPTORCH_LOG_LEVEL = Setting("POPTORCH_LOG_LEVEL", "WARN")
POPTORCH_SMALL_IPU_MODEL = Setting("POPTORCH_SMALL_IPU_MODEL")
POPLAR_ENGINE_OPTIONS = Setting("POPLAR_ENGINE_OPTIONS", "{}")
PVTI_OPTIONS = Setting("PVTI_OPTIONS", "{}")
POPLAR_TARGET_OPTIONS = Setting("POPLAR_TARGET_OPTIONS")

# poprun describes an instance with these.
TOTAL_REPLICAS = Setting("POPDIST_NUM_TOTAL_REPLICAS")
LOCAL_REPLICAS = Setting("POPDIST_NUM_LOCAL_REPLICAS")
IPUS_PER_REPLICA = Setting("POPDIST_NUM_IPUS_PER_REPLICA")
REPLICA_OFFSET = Setting("POPDIST_REPLICA_INDEX_OFFSET")
LOCAL_INSTANCE = Setting("POPDIST_LOCAL_INSTANCE_INDEX")
UNIFORM_REPLICAS = Setting("POPDIST_UNIFORM_REPLICAS_PER_INSTANCE")
