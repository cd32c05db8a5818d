"""Event files: their format, writing them, and finding them."""
