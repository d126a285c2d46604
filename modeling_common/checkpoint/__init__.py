"""Finding, reading and writing Hugging Face checkpoints."""
