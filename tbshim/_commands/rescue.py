"""What the standby does once its trainer has died."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tbshim._base.guard import Reporter
from tbshim._base.orders import Order
from tbshim._commands.job import FOLDER_ERRORS, Job, Terms, terms_for
from tbshim._commands.survey import Folder, folder_at, survey
from tbshim._replica import registry, turns


def rescue(orders: dict[str, Order]) -> None:
    """Follow the runs of a dead trainer's writers, unless a restart or a sync has got there."""
    folders = {writer: list(_adopted(Path(order.folder))) for writer, order in orders.items()}
    jobs: list[Job] = []
    for writer, order in orders.items():
        os.environ.update(order.environment)
        terms = terms_for(order.cfg, Reporter(), order.options)
        terms.waits_out_outages = True
        for folder in folders[writer]:
            with contextlib.suppress(*FOLDER_ERRORS):
                jobs += _open_runs_of(writer, folder, terms)
    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        pool.map(Job.send_and_finish, jobs)
    for order in orders.values():
        turns.store_leftovers(Path(order.folder))


def _adopted(root: Path) -> Iterator[Folder]:
    """A writer's folder, and any other that keeps its run; with every stream given to its run."""
    folders = {root: folder_at(root, root, [])} | {folder.path: folder for folder in survey(root)}
    for path, folder in folders.items():
        if path == root or folder.guests or root not in path.parents:
            with contextlib.suppress(*FOLDER_ERRORS):
                with registry.editing(registry.state_folder(str(path))) as runs:
                    folder.adopt(runs)
                yield folder


def _open_runs_of(writer_id: str, folder: Folder, terms: Terms) -> Iterator[Job]:
    with registry.editing(state := registry.state_folder(str(folder.path))) as runs:
        for run in runs:
            if any(os.path.basename(owner).startswith(writer_id) for owner in run.owners):
                with (job := Job(folder, terms.reporter)).failing_alone():
                    job.prepare(state, run, terms)
                    if not job.has_nothing_to_do(state, run):
                        job.open(state, run)
                        yield job
