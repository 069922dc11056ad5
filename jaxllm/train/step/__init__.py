"""The train step: gradients, losses and optimizers, as pure functions."""
