"""W&B in memory: the `CommandAccess`, `Server`, `Client` and `Connection` of `_runs/protocols.py`.

tests/faults/test_contract.py checks that it behaves like the real SDK with the stand-in.
"""

from dataclasses import dataclass, field

from fast_machine import FastMachine
from jobs import wait_until
from simulated import Clock, SimulatedMachine

from tbshim._rows.source_ranges import SOURCES_KEY
from tbshim._runs.protocols import (
    PAGE_ROWS,
    ContentRefused,
    LogResult,
    RunDeleted,
    RunInfo,
    RunUnreadable,
    ServerUnreachable,
    StartRefused,
)

UPLOAD_SECONDS = 15


@dataclass
class MemoryRun:
    project: str | None
    labels: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    received: list = field(default_factory=list)  # every row, even one that was overwritten later
    arrivals: list = field(default_factory=list)  # when each upload came, and its number of rows
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    axes: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)
    output: str = ""
    exit_code: int | None = None
    starts: int = 0

    def points(self, rows=None):
        """(name, x, value) for each value, with the x of the axis that its series has."""
        x_names = {"_step", "_timestamp", SOURCES_KEY, "global_step", *self.axes.values()}
        x_names.add("tensorboard_step")
        return [
            (name, row.get(self.axes.get(name, "global_step")), value)
            for row in (self.rows if rows is None else rows)
            for name, value in row.items()
            if name not in x_names
        ]


class MemoryWandb:
    """The server, and the access to it. Each of `faults` is raised in turn, by the method named.

    Time is simulated, unless it `is_real_time`, as tests with threads need.
    """

    project = entity = None

    def __init__(self, is_real_time=False):
        self.clock = None if is_real_time else Clock()
        self._fast_machine = FastMachine()
        self.lag = 0.02 if is_real_time else 3  # until any query shows a row
        self.max_lag = 0.05 if is_real_time else 20
        self.mode = "online"
        self.runs = {}
        self.offline_parts = []
        self.deleted = set()
        self.faults = []
        self.down_until = 0
        self.is_readable = True
        self.keeps_sources = True
        self.can_rewind = True
        self.rows_hidden = 0  # this many last rows are counted, but cannot be read yet
        self.lost_steps = set()  # these rows are counted, and can never be read
        self.uncounted = 0  # this many rows can be read, and are not counted
        self.refuses = lambda row: False  # an upload that holds such a row fails whole
        self.counts_asked = 0
        self.rows_read = 0
        self.pages = []  # the range of steps of each
        self.uploads_by_itself = False  # as wandb does, every 15 s
        self.uploads_at_once = False
        self.server = self

    @property
    def run(self):
        (only,) = self.runs.values()
        return only

    @property
    def now(self):
        return self.clock.now if self.clock else self._fast_machine.uptime()

    @property
    def is_down(self):
        return self.now < self.down_until

    def machine(self, **how):
        """Return the machine of a new process."""
        return SimulatedMachine(self.clock, **how) if self.clock else self._fast_machine

    def let_time_fly_until(self, condition):
        """Wait in real time, and advance the clock by a second at each poll."""
        wait_until(lambda: condition() or self._fast_machine.skip(1))

    def fail_if_due(self, method):
        if self.faults and self.faults[0][0] == method:
            raise self.faults.pop(0)[1]

    def raise_if_down(self):
        if self.is_down:
            raise ServerUnreachable("the server does not answer")

    def is_offline(self):
        return self.mode == "offline"

    def client(self, reporter=None, machine=None):
        return MemoryClient(self, self.mode, machine)

    def init(self, run_id, machine=None):
        """The script's own `wandb.init`, with `resume="allow"`. Return a client that joins it."""
        return JoinedClient(self, run_id, machine)

    def store(self, run, offset, rows):
        """Store rows, overwriting from the offset on. The real server may or may not do that."""
        run.rows[offset:] = rows
        run.received += rows
        run.arrivals.append((self.now, len(rows)))

    def sync_offline_parts(self):
        """Upload the offline parts, as `wandb sync` does."""
        while self.offline_parts:
            run_id, part = self.offline_parts.pop(0)
            run = self.runs.setdefault(run_id, MemoryRun(part.project))
            self.store(run, len(run.rows), part.rows)

    def shown(self, run):
        late = sum(rows for arrived, rows in run.arrivals[-200:] if arrived + self.lag > self.now)
        return run.rows[: max(0, len(run.rows) - late)]

    def count_rows(self, run):
        self._answer()
        self.counts_asked += 1
        is_there = run.run_id in self.runs and run.run_id not in self.deleted
        return len(self.shown(self.runs[run.run_id])) - self.uncounted if is_there else None

    def read_state(self, run):
        self._answer()
        return {None: "running", 0: "finished"}.get(self.runs[run.run_id].exit_code, "failed")

    def url_of(self, run):
        return f"memory/runs/{run.run_id}"

    def add_tag(self, run, tag):
        self._answer()
        labels = self.runs[run.run_id].labels
        labels["tags"] = list(dict.fromkeys([*labels.get("tags", []), tag]))

    def read_page(self, run, start, stop):
        self._answer()
        self.pages.append(range(start, stop))
        shown = self.shown(self.runs[run.run_id])
        shown = shown[: max(0, len(shown) - self.rows_hidden)]
        shown = [row for row in shown if row["_step"] not in self.lost_steps]
        rows = sorted((r for r in shown if start <= r["_step"] < stop), key=lambda r: r["_step"])
        self.rows_read += len(rows)
        rows = rows[:: -(-len(rows) // PAGE_ROWS) or 1]
        return [
            {k: v for k, v in r.items() if self.keeps_sources or k != SOURCES_KEY} for r in rows
        ]

    def missing_files(self, run, names):
        return []

    def _answer(self):
        self.raise_if_down()
        if not self.is_readable:
            raise RunUnreadable("the server does not say")


class MemoryClient:
    """As with wandb, rows wait here until `upload` or the finish, and a fault loses them."""

    is_joined = False
    address = "memory"

    def __init__(self, wandb, mode, machine):
        self.in_flight = []
        self.is_open = False
        self.error = None
        self._wandb, self._mode = wandb, mode
        self._machine = machine or wandb.machine()
        self._has_ended = False
        self._was_refused = False

    def upload(self, rows=None):
        """Let the oldest rows arrive; by default, all."""
        self._was_refused |= any(map(self._wandb.refuses, self.in_flight[:rows]))
        if self.in_flight[:rows] and not (self._was_refused or self._wandb.is_down):
            self._wandb.store(self._run, self._offset, self.in_flight[:rows])
            self._offset += len(self.in_flight[:rows])
            del self.in_flight[:rows]

    has_lost_run_object = False
    run_handle = None

    def is_disabled(self):
        return False

    def mode(self):
        return self._mode

    def server(self):
        return self._wandb

    def connect(self, request):
        self._step("connect")
        is_resumed = self._mode != "offline" and request.run_id in self._wandb.runs
        run = self._start(request.run_id, request.project, request.start_point)
        run.labels |= request.labels
        if request.name_if_new and not is_resumed:
            run.labels["name"] = request.name_if_new
        run.config |= request.config
        self.info = RunInfo(
            project=run.project,
            entity=request.entity,
            name=run.labels.get("name"),
            url=None if self._mode == "offline" else f"memory/runs/{request.run_id}",
            next_step=self._next_step,
            is_resumed=is_resumed,
            is_offline=self._mode == "offline",
        )
        return self

    def lowest_free_step(self):
        return 0

    def check(self):
        self._step("check")
        if self._was_refused:
            raise ContentRefused("wandb stopped uploading: 400 Bad Request")

    def flush(self, exit_code):
        self._step("finish")
        self.is_open = False
        if self._mode != "offline" and self._wandb.is_down:  # wandb keeps trying
            self._wandb.clock.advance(self._wandb.down_until - self._wandb.now)
        self.upload()
        self.in_flight = []
        if self._was_refused:
            self.check()
        self._run.exit_code = exit_code

    def finish(self, exit_code, was_preempted):
        self.flush(exit_code)
        self._has_ended = True

    def has_ended_complete(self):
        return self._has_ended

    def disconnect(self, exit_code):
        self.in_flight = []
        self.is_open = False

    def pop_error(self):
        error, self.error = self.error, None
        return error

    def define_axes(self, axes):
        self._run.axes |= axes

    def define_metrics(self, definitions):
        self._run.axes |= {name: given["step_metric"] for name, given in definitions.items()}

    def log(self, rows):
        logged = LogResult([], [])
        for row in rows:
            self._step("log")
            kinds = [getattr(value, "kind", None) for value in row.values.values()]
            if "table" in kinds and self._mode != "offline" and self._wandb.is_down:
                logged.postponed.append(row)
                continue
            metadata = dict.fromkeys(row.step_names, row.step) | {"_timestamp": row.walltime}
            self._log(row.values | metadata | {SOURCES_KEY: row.sources.to_text()}, row.number)
        if self._wandb.uploads_at_once:
            self.upload()
        return logged

    def update_labels(self, labels):
        self._run.labels |= labels

    def restore_script_config(self, values):
        pass

    def write_output(self, text):
        self._run.output += text

    def update_config(self, values, overwrite):
        self._run.config = self._run.config | values if overwrite else values | self._run.config

    def update_summary(self, values, overwrite):
        values = {name: value for name, value in values.items() if name != "_step"}
        self._run.summary = self._run.summary | values if overwrite else values | self._run.summary

    def alert(self, title, text, level):
        self._run.alerts.append((title, text, level))

    def _start(self, run_id, project, start_point):
        wandb = self._wandb
        if self._mode == "offline":
            run = MemoryRun(project)
            wandb.offline_parts.append((run_id, run))
        else:
            wandb.raise_if_down()
            if run_id in wandb.deleted:
                raise RunDeleted("W&B refused the run")
            if "resume_from" in start_point and not wandb.can_rewind:
                raise StartRefused('Cannot query field "rewindRun"')
            run = wandb.runs.setdefault(run_id, MemoryRun(project))
        # wandb uses the count, and a tail that lags further.
        shown = wandb.shown(run)
        tail = shown[: int(0.7 * len(shown))][-1:]
        self._offset = len(shown)
        self._next_step = max([len(shown), *(row["_step"] + 1 for row in tail)])
        if "resume_from" in start_point:
            self._next_step = int(start_point["resume_from"].rpartition("=")[2]) + 1
            run.rows[:] = [row for row in run.rows if row["_step"] < self._next_step]
            self._offset = len(run.rows)
        run.exit_code = None
        run.axes = {}  # a resume forgets them
        run.starts += 1
        self._run, self._was_refused, self.is_open = run, False, True
        if wandb.uploads_by_itself:
            self._upload_regularly(run.starts)
        return run

    def _upload_regularly(self, start):
        if self.is_open and self._run.starts == start:
            self.upload()
            self._machine.later(lambda: self._upload_regularly(start), UPLOAD_SECONDS)

    def _log(self, row, step):
        assert step >= self._next_step, "wandb would drop this row"
        self._next_step = step + 1
        self.in_flight.append(row | {"_step": step})
        self._run.summary |= {k: v for k, v in row.items() if k[0] != "_" and k != "global_step"}

    def _step(self, method):
        if self._wandb.clock:
            self._machine.step()
        self._wandb.fail_if_due(method)


class JoinedClient(MemoryClient):
    """The script's wandb-core, with a run that the script has started and ends.

    It has a machine of its own, so it outlives any uploader that `attach`es to it.
    """

    is_joined = True

    def __init__(self, wandb, run_id, machine=None):
        super().__init__(wandb, wandb.mode, machine)
        self._is_resumed = run_id in wandb.runs
        self._run_id = run_id
        self._start(run_id, None, {})
        self._start_id = f"{run_id} {self._run.starts}"
        self._uploader = self._machine

    def attach(self, machine):
        self._uploader = machine
        return self

    def script_log(self, values):
        self._log(values, self._next_step)

    def script_finish(self):
        self._uploader, self._wandb.faults = self._machine, []
        super().finish(0, was_preempted=False)

    def mark_finished_by_script(self):
        assert self._has_ended

    def connect(self, request):
        url = f"memory/runs/{self._run_id}"
        self.info = RunInfo(
            None, None, None, url, self._next_step, self._is_resumed, self._start_id
        )
        return self

    def lowest_free_step(self):
        return self._next_step

    def finish(self, exit_code, was_preempted):
        """Leave the run open."""

    def disconnect(self, exit_code):
        """Do nothing, since the run survives a fault."""

    def _step(self, method):
        if self._wandb.clock:
            self._uploader.step()
        self._wandb.fail_if_due(method)
