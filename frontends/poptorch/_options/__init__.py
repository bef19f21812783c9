"""The parts of `Options`: how values are stored, the groups of options, and the execution strategies."""
