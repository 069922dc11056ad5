"""From documents to batches: token stores, sequence layouts, mixtures and the loader."""
