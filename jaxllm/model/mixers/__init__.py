"""Token mixers: the part of a layer that exchanges information between tokens."""
