"""The ranks of one job: who holds which replicas, what they must agree on, and signals."""
