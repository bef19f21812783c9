"""Graph functions with state."""

from __future__ import annotations

from typing import Any


class Module:
    """`Ir.create_graph(module, ...)` traces `build`, which can keep the graph inputs it adds as attributes."""

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add the module's ops to the current graph, and return its outputs. Subclasses define this."""
        raise NotImplementedError(f"{type(self).__name__} must define `build`.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)
