"""A writer's settings: `WandBConfig`, and the variables and defaults that fill it in."""
