"""Passes that make a Program cheaper to run. None changes a bit of any result, and none depends on the layout."""

from __future__ import annotations

from dataclasses import replace

from ipusim.passes.prune import prune
from ipusim.passes.rewriting import everywhere
from ipusim.program import Program

PIPELINE = [prune]


def optimise(program: Program) -> Program:
    entries = dict(program.entries)
    for rewrite in PIPELINE:
        entries = {name: replace(entry, region=everywhere(rewrite, entry.region)) for name, entry in entries.items()}
    return replace(program, entries=entries)
