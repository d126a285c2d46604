"""transformers' padded batches, with their masks and columns, translated into sequences and back."""
