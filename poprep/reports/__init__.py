"""What a session's program would need on a system of IPUs, as a table, a dict, a page or a trace."""

from poprep.reports.reports import Report, report
