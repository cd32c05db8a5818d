"""Which run each writer feeds, and how it shares that with a program that calls wandb."""
