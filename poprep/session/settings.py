"""What a front end's options and device mean for a session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ipusim.state import Numerics
from poprep.job.distribution import Distribution
from poprep.session.synthetic import Synthetic


@dataclass(frozen=True)
class Settings:
    """All that a compilation needs to know, besides its source."""

    distribution: Distribution
    name: str = ""
    architecture: str = "ipu2"
    is_hardware: bool = False
    """The device stands for real IPUs, so a Program must fit in their memory."""
    ipus: int = 1
    """What the device has for each replica."""
    numerics: Numerics = field(default_factory=Numerics)
    stochastic_rounding: bool = False
    checks_float8_scales: bool = True
    seed: int | None = None
    """The first random seed. By default it comes from the clock."""
    synthetic: Synthetic | None = None
    """How inputs are made up, if the program does not supply them."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """The options that shape the Program, by names that an error can show."""
    shared: Mapping[str, object] = field(default_factory=dict)
    """The options that every rank must set alike."""
    cache: Path | None = None
    """The folder of the executable cache."""
    saves_program: bool = True
    """If False, a saved executable only describes its Program."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What a saved executable says of the device and the options."""
