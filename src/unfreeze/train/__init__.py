"""Training: the trainer, optimisers and losses."""
