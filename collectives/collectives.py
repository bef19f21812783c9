"""`poprep_collectives` under its earlier name. poprep never imports this, because a user's file may shadow it."""

import sys

import poprep_collectives
from ipusim.aliases import alias_modules

alias_modules({"collectives": "poprep_collectives"})
sys.modules[__name__] = poprep_collectives
