"""The error that poprun reports with status 2."""


class LaunchError(Exception):
    """The job cannot be started as asked."""
