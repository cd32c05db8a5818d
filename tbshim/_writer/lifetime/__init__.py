"""Opens a writer, binds it to a run, and closes it, also at exit."""
