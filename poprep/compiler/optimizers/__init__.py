"""Optimizers, as arithmetic on one weight. They know nothing of replicas, shards, loops or number formats."""
