"""What a folder stores of its runs: their records, notes and leases."""
