"""Machines whose time passes only when someone waits, and whose processes crash where told to."""

import heapq
import itertools
import math
import threading
import time
import types

from tbshim._folder import leases
from tbshim._folder.machine import DiskQueue, Machine
from tbshim._runs import run_lease


class Crash(BaseException):
    """The process is dead. Whatever it still tries to do raises this again."""


class Clock:
    """The time that all simulated machines share, and the jobs that are due later."""

    def __init__(self):
        self.now = 0.0
        self._due = []
        self._order = itertools.count()
        self._lock = threading.RLock()
        self.on_step = lambda: None  # called before each write, or call to wandb, of any machine

    def schedule(self, job, delay):
        with self._lock:
            heapq.heappush(self._due, (self.now + delay, next(self._order), job))

    def advance(self, seconds):
        with self._lock:
            end = self.now + seconds
            while self._due and self._due[0][0] <= end:
                due, _, job = heapq.heappop(self._due)
                self.now = max(self.now, due)
                job()
            self.now = max(self.now, end)


class SimulatedMachine(Machine):
    """One process. Its background work is done at once, on the caller's thread.

    It crashes in the write, or the call to wandb, after `steps_left` more of them. That write is
    left half done.
    """

    def __init__(self, clock, host="node", skew=0.0):
        self.clock, self._host, self.skew = clock, host, skew
        self.steps_left = math.inf
        self.is_dead = False
        self.children = []  # they die with it

    def host(self):
        return self._host

    def time(self):
        return time.time() + self.skew

    def uptime(self):
        return self.clock.now + 1000 * len(self._host)

    def wait(self, flag, seconds):
        if not flag.is_set:
            self.clock.advance(seconds)
        self.raise_if_dead()
        return flag.is_set

    def queue(self, name, on_error):
        return _Queue(self, name, on_error)

    def worker(self, name, on_error, tick):
        """It only ticks. Nothing may be put on it but the call that wakes it."""

        def tick_again_and_again():
            if (pause := tick()) is not None:
                self.later(tick_again_and_again, pause)

        return types.SimpleNamespace(put=tick_again_and_again)

    def append(self, path, offset, content):
        self.step(lambda: Machine.append(self, path, offset, content[: len(content) // 2]))
        super().append(path, offset, content)

    def write_in_place(self, path, pieces, is_durable):
        halves = [(offset, content[: len(content) // 2]) for offset, content in pieces]
        self.step(lambda: Machine.write_in_place(self, path, halves, is_durable=False))
        super().write_in_place(path, pieces, is_durable=False)

    def later(self, job, delay):
        def run_unless_dead():
            try:
                self.raise_if_dead()
                job()
            except Crash:
                return

        self.clock.schedule(run_unless_dead, delay)

    def step(self, half_of_it=lambda: None):
        self.raise_if_dead()
        self.clock.on_step()
        self.steps_left -= 1
        if self.steps_left < 0:
            half_of_it()
            self.kill()
            raise Crash

    def kill(self):
        """Its lease files stay, and say that their process is gone."""
        self.is_dead = True
        for child in self.children:
            child.kill()
        for held in (leases._held_here, run_lease._ids_in_use):
            for name in [name for name, machine in held.items() if machine is self]:
                del held[name]

    def raise_if_dead(self):
        if self.is_dead:
            raise Crash


class _Queue(DiskQueue):
    def __init__(self, machine, name, on_error):
        def submit(job, delay):
            machine.later(job, delay) if delay else job()

        super().__init__(name, on_error)
        self._submit = submit
        self._machine = machine

    def put(self, *arguments):
        self._machine.raise_if_dead()
        return super().put(*arguments)
