"""Training: the trainer, optimisers, schedules and losses."""
