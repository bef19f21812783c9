"""What both kinds of file share: checksummed arrays in HDF5, listed in a checksummed JSON manifest.

HDF5 only lays the file out. Arrays are contiguous, and are read and written in pieces straight at their offsets, which
works on several threads, needs no lock, and cannot reach another file.
"""

from poprep.files import FileName
from poprep.storage.container.layout import VERSION, VERSIONS, Kind, Stored, dataset_path
from poprep.storage.container.pieces import PIECE_BYTES, on_threads, piece_length
from poprep.storage.container.reader import Container, changed, damaged, stamp_of
from poprep.storage.container.writer import Writer, writing
from poprep.storage.dtypes import dtype_name, named_dtype

__all__ = [
    "PIECE_BYTES",
    "VERSION",
    "VERSIONS",
    "Container",
    "FileName",
    "Kind",
    "Stored",
    "Writer",
    "changed",
    "damaged",
    "dataset_path",
    "dtype_name",
    "named_dtype",
    "on_threads",
    "piece_length",
    "stamp_of",
    "writing",
]
