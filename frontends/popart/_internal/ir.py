"""Upstream's name for `popart.bindings`."""

import sys

from popart import bindings

sys.modules[__name__] = bindings
