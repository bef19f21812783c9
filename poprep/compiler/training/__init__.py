"""Turning a forward model into what one PopART `run` does: gradients, updates, anchors and the loops around them."""
