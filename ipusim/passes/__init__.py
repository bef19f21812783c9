"""Passes that make a Program cheaper to run. Each depends on the Program alone, never on the layout."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ipusim.garbage import collector_paused
from ipusim.passes.fusion import fuse_elementwise
from ipusim.passes.hoisting import hoist_invariants
from ipusim.passes.keyed_noise import key_noise
from ipusim.passes.permuted_products import fuse_permuted_products
from ipusim.passes.prune import prune
from ipusim.passes.recomputing import recompute
from ipusim.passes.rewriting import Pass, everywhere
from ipusim.passes.simplify import simplify
from ipusim.passes.strips import attend_in_strips
from ipusim.program import Program


@collector_paused()
def optimise(program: Program, fuse: bool = True) -> Program:
    """Fusing changes no bit, so a run that checks every op gives the results of one that does not."""
    overflow = program.numerics.overflow
    pipeline: list[Pass] = [prune, partial(key_noise, overflow=overflow), simplify, prune]
    pipeline += [partial(attend_in_strips, overflow=overflow), recompute, hoist_invariants]
    if fuse:
        pipeline += [fuse_permuted_products, partial(fuse_elementwise, overflow=overflow)]
    entries = dict(program.entries)
    for rewrite in pipeline:
        entries = {name: replace(entry, region=everywhere(rewrite, entry.region)) for name, entry in entries.items()}
    return replace(program, entries=entries)
