"""One training step in each engine. A module has `prepare(workload, **options)`, which returns the step."""
