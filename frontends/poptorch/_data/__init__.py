"""Loading data: batches of the size that a call takes, each process's part of them, and loading in the background."""
