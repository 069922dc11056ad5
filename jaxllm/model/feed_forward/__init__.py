"""Feed-forward blocks: the part of a layer that transforms each token separately."""
