"""`poprun`: starts one process per instance through MPI. It never starts MPI itself."""
