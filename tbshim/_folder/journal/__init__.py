"""A stream's journal: its records, and what they add up to."""
