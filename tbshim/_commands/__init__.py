"""The commands that run in a process of their own. They import no torch."""
