"""The log folder: where it is, the files in it, and who is using them.

A stream is what one writer logs for one run, and a position is an index in a stream. A stream's
journal has the order of its events, and the records that event files cannot hold. A lease says that
a process is still writing a stream, or uploading a run. docs/architecture.md defines all terms.
"""
