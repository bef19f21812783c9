import sys

from poprep.cli import main

sys.exit(main())
