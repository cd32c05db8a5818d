"""The side process, which uploads for a trainer, and the trainer's end of it."""
