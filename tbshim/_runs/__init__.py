"""The rules for runs and jobs, and what a log folder stores of its runs."""
