"""A machine for real threads. Its pauses are short, and its clock jumps when a test says so."""

from tbshim._folder.machine import DiskQueue, Machine


class FastMachine(Machine):
    """Its clock keeps real time otherwise, so no deadline passes just because the CPU is busy."""

    def __init__(self):
        self._skipped = 0.0

    def skip(self, seconds):
        self._skipped += seconds

    def uptime(self):
        return super().uptime() + self._skipped

    def wait(self, flag, seconds):
        return super().wait(flag, _shortened(seconds))

    def queue(self, name, on_error):
        return _Queue(name, on_error)

    def worker(self, name, on_error, tick):
        return super().worker(name, on_error, lambda: (pause := tick()) and _shortened(pause))


class _Queue(DiskQueue):
    def put_later(self, seconds, task):
        super().put_later(_shortened(seconds), task)


def _shortened(seconds):
    """The waits for the server's lag are short already, and must be real."""
    return seconds if seconds < 0.1 else seconds / 50
