"""Runs a Program for the replicas that one rank owns.

A value is rows plus a map from replica to row (`rows`), so what is equal on several replicas is stored and computed
once. A region is cut into stages at the ops that need every replica (`segments`). Within a stage, shared work runs once
and the rest runs a block of replicas at a time on the thread pool, folding reductions as it goes (`blocks`).
"""

from ipusim.engine.engine import Engine
from ipusim.engine.host import ArrayIO, CallbackIO, HostIO
from ipusim.engine.rows import Rows, Sharing

__all__ = ["ArrayIO", "CallbackIO", "Engine", "HostIO", "Rows", "Sharing"]
