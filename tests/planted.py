"""Finding the lines of planted bugs, which end in a comment such as `# missing. grouping.`"""

from pathlib import Path


def line_of(bug, module):
    lines = Path(module.__file__).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if bug in map(str.strip, line.partition("  # ")[2].split(".")))
    return f"{module.__file__}:{number}"
