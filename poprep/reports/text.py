"""A report for the terminal."""

from __future__ import annotations

import textwrap

from poprep.reports import tables
from poprep.reports.advice import advice_lines
from poprep.reports.figures import Figures
from poprep.reports.tables import Table
from poprep.reports.wording import LEFT_OUT, aligned, printable


def as_text(figures: Figures) -> str:
    """Return the report's headlines, tables, notes and advice."""
    peaks = figures["peak_bytes"]
    name = printable(figures["name"]) or "The program"
    sections = [
        tables.memory_table(figures),
        tables.largest_table(figures, peaks.index(max(peaks))),
        tables.stash_table(figures),
        tables.link_table(figures),
        tables.transfer_table(figures, 10),
        tables.time_table(figures),
        tables.expected_time_table(figures),
    ]
    paragraphs = [
        f"{name} on {figures['system']}: {tables.job(figures)}",
        aligned(tables.headlines(figures), [False, True, False], indent="  "),
        *(table_as_text(table) for table in sections if table.rows),
        *(
            textwrap.fill(note, 120, break_long_words=False)
            for note in (*figures["notes"], *advice_lines(figures), LEFT_OUT)
        ),
    ]
    return "\n\n".join(paragraphs)


def table_as_text(table: Table) -> str:
    """Return the title, then the rows in aligned columns."""
    return f"{table.title}\n{aligned([table.headings, *table.rows], table.numeric, indent='  ')}"
