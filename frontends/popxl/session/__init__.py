"""Running an Ir."""

from popxl.session.session import Session
from popxl.session.transfers import StreamBufferMaps, d2hStreamBufferMaps, h2dStreamBufferMaps
