"""`poprep_launch` under its earlier name. poprep never imports this, because a user's file may shadow it."""

import sys

import poprep_launch
from ipusim.aliases import alias_modules

if __name__ == "__main__":
    from poprep_launch.poprun import main

    main()
else:
    alias_modules({"launch": "poprep_launch"})
    sys.modules[__name__] = poprep_launch
