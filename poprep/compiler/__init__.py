"""From a model's forward Graph to a Program: gradients, optimizers, training transforms and custom ops."""
