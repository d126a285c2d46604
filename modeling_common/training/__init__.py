"""What fine-tuning needs of a model: the loss, gradient checkpointing and a vocabulary that can grow."""
