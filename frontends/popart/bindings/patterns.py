"""Patterns rewrite a graph without changing its values. Here they only hold a choice."""

from popart.enums import PatternsLevel
from popart.patterns import Patterns

__all__ = ["Patterns", "PatternsLevel"]
