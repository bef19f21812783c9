"""What all kinds of file share: checksummed arrays in HDF5, listed in a checksummed JSON manifest.

HDF5 only lays the file out. Arrays are contiguous, and are read and written in pieces straight at their offsets, which
works on several threads, needs no lock, and cannot reach another file.
"""

from poprep.files.container.layout import VERSIONS, Kind, Stored, dataset_path
from poprep.files.container.pieces import PIECE_BYTES, on_threads, piece_length
from poprep.files.container.reader import Container, changed, damaged, stamp_of
from poprep.files.container.writer import Writer, check_replaceable, writing
