class LaunchError(Exception):
    """The job cannot be started as asked."""
