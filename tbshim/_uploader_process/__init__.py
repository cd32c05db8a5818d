"""The process that uploads for a trainer, and the trainer's side of it."""
