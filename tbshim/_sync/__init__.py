"""The `tbshim sync` command."""
