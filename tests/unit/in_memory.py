"""W&B in memory: the `Access`, `Server`, `Client` and `Connection` of `_upload/client.py`."""

from dataclasses import dataclass, field

from tbshim._upload.client import ContentRefused, RunDeleted, RunInfo, RunUnreadable


@dataclass
class MemoryRun:
    project: str | None
    labels: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    axes: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)
    exit_code: int | None = None
    starts: int = 0

    @property
    def resume_step(self):
        """As wandb works it out: from the row count, and from a tail that lags."""
        cached = self.rows[: int(0.7 * len(self.rows))]
        return max([len(self.rows), *(row["_step"] + 1 for row in cached[-1:])])

    def points(self):
        """(name, x, value) for each value, with the x of the axis that its series has."""
        x_names = {"_step", "_timestamp", "global_step", *self.axes.values()}
        return [
            (name, row[self.axes.get(name, "global_step")], value)
            for row in self.rows
            for name, value in row.items()
            if name not in x_names
        ]


class MemoryWandb:
    """The server, and the access to it. Each of `faults` is raised in turn, by the method named."""

    project = entity = None

    def __init__(self):
        self.runs = {}
        self.deleted = set()
        self.faults = []
        self.is_readable = True
        self.rows_hidden = 0  # the last so many are counted, but cannot be read yet
        self.refuses = lambda row: False  # an upload that holds such a row fails whole
        self.counts_asked = 0
        self.rows_read = 0
        self.uploads_at_each_count = False
        self.uploads_at_once = False
        self.server = self

    @property
    def run(self):
        (only,) = self.runs.values()
        return only

    def fail_if_due(self, method):
        if self.faults and self.faults[0][0] == method:
            raise self.faults.pop(0)[1]

    def is_offline(self):
        return False

    def client(self, reporter=None, scratch=None):
        return MemoryClient(self)

    def count_rows(self, run):
        return self.count_of(self.runs[run.run_id]) if run.run_id in self.runs else None

    def read_rows(self, run, start):
        return self.rows_of(self.runs[run.run_id], start)

    def count_of(self, run):
        self.counts_asked += 1
        if not self.is_readable:
            raise RunUnreadable("the server does not say")
        return len(run.rows)

    def rows_of(self, run, start):
        if not self.is_readable:
            raise RunUnreadable("the server does not say")
        shown = run.rows[: max(0, len(run.rows) - self.rows_hidden)]
        rows = [row for row in shown if row["_step"] >= start]
        self.rows_read += len(rows)
        return rows

    def lacking_files(self, run, names):
        return []


class MemoryClient:
    """As with wandb, rows wait here until `upload` or the finish, and a fault loses them."""

    is_joined = False
    address = "memory"

    def __init__(self, wandb):
        self.in_flight = []
        self._wandb = wandb
        self._has_ended = False
        self._was_refused = False
        self.error = None

    def upload(self, rows=None):
        """Let the oldest rows arrive; by default, all."""
        self._was_refused |= any(map(self._wandb.refuses, self.in_flight[:rows]))
        if not self._was_refused:
            self._run.rows += self.in_flight[:rows]
            del self.in_flight[:rows]

    def is_disabled(self):
        return False

    def connect(self, request):
        self._wandb.fail_if_due("connect")
        if request.run_id in self._wandb.deleted:
            raise RunDeleted("W&B refused the run")
        run = self._run = self._wandb.runs.setdefault(request.run_id, MemoryRun(request.project))
        run.labels |= request.labels
        if request.name_if_new and not run.starts:
            run.labels["name"] = request.name_if_new
        run.exit_code = None
        run.config |= request.config
        run.axes = {}  # a resume forgets them
        run.starts += 1
        self._was_refused = False
        self._next_step = max((row["_step"] + 1 for row in run.rows), default=0)
        self.info = RunInfo(
            project=run.project,
            entity=request.entity,
            name=run.labels.get("name"),
            url=f"memory/runs/{request.run_id}",
            next_step=run.resume_step,
        )
        return self

    def lowest_free_step(self):
        return 0

    def check(self):
        self._wandb.fail_if_due("check")
        if self._was_refused:
            raise ContentRefused("wandb stopped uploading: 400 Bad Request")

    def finish(self, exit_code, was_preempted):
        self._wandb.fail_if_due("finish")
        self.upload()
        if self._was_refused:
            self.check()
        self._run.exit_code = exit_code
        self._has_ended = True

    def has_ended_whole(self):
        return self._has_ended

    def disconnect(self, exit_code):
        self.in_flight = []

    def count_rows(self):
        if self._wandb.uploads_at_each_count:
            self.upload()
        return self._wandb.count_of(self._run)

    def read_rows(self, start):
        return self._wandb.rows_of(self._run, start)

    def take_error(self):
        error, self.error = self.error, None
        return error

    def define_axes(self, axes):
        self._run.axes |= axes

    def define_metrics(self, definitions):
        self._run.axes |= {name: given["step_metric"] for name, given in definitions.items()}

    def log(self, rows):
        for row in rows:
            self._wandb.fail_if_due("log")
            assert row.number >= self._next_step, "the run has a row of this `_step` already"
            self._next_step = row.number + 1
            place = {"_step": row.number, "global_step": row.step, "_timestamp": row.walltime}
            self.in_flight.append(row.values | place)
            self._run.summary |= row.values
        if self._wandb.uploads_at_once:
            self.upload()
        return []

    def update_config(self, values, overwrite):
        self._run.config = self._run.config | values if overwrite else values | self._run.config

    def update_summary(self, values, overwrite):
        self._run.summary = self._run.summary | values if overwrite else values | self._run.summary

    def alert(self, title, text, level):
        self._run.alerts.append((title, text, level))
