"""Carrying out a request: claim the folder, run what is missing, and seal.

Correctness rests on the plan's exclusive creation, on tasks that always give the same bytes, and
on files that appear whole. The lock only saves a second process from repeating the first's work.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from arrowpack.conversion.plan import Plan, read_plans, receipt_file
from arrowpack.conversion.request import Request
from arrowpack.conversion.reuse import (
    Agenda,
    difference,
    mending_jobs,
    pending_jobs,
    read_receipts,
    survey,
)
from arrowpack.conversion.seal import discard_run, manifest_of, seal_run
from arrowpack.conversion.task import Job
from arrowpack.errors import CorpusError
from arrowpack.store.folder import Folder
from arrowpack.store.manifest import Manifest, read_manifest
from arrowpack.store.output import clear
from arrowpack.store.verify import changed_tokenizer_files

logger = logging.getLogger(__name__)

Execute = Callable[[Sequence[Job]], None]


@dataclass(frozen=True)
class Result:
    manifest: Manifest | None  # None while other processes still have tasks
    converted: int  # tasks that this process ran
    mended: int


def carry_out(request: Request, execute: Execute) -> Result:
    folder = request.folder
    agenda = survey(request)
    mended = 0
    for plan, inputs in zip(agenda.sealed, agenda.known, strict=True):
        mended += _mend(request, plan, mending_jobs(request, plan, inputs), execute)
    converted = 0
    if agenda.new:
        converted, sealed = _convert(request, agenda, execute)
        if not sealed:
            return Result(None, converted, mended)

    plans = [plan for plan in read_plans(folder) if plan.receipts is not None]
    manifest = manifest_of(plans)
    if changed_tokenizer_files(folder, manifest):
        request.encoder.bundle.save_in(folder)
    if not _is_written(folder, manifest):
        manifest.write(folder)
    names = folder.names()
    for plan in plans:
        # Once a run is sealed, only a process that mends it has any use for its work folder.
        if plan.work in names and (agenda.new or request.process_count == 1):
            folder.remove(plan.work)
    return Result(manifest, converted, mended)


def _is_written(folder: Folder, manifest: Manifest) -> bool:
    try:
        return read_manifest(folder) == manifest
    except CorpusError:
        return False


def _mend(request: Request, plan: Plan, jobs: list[Job], execute: Execute) -> int:
    if jobs:
        request.folder.make(plan.work)
        execute(jobs)
        fresh = read_receipts(request.folder, plan)
        receipts = [fresh.get(task, old) for task, old in enumerate(plan.receipts or ())]
        if [r["shards"] for r in receipts] != [r["shards"] for r in plan.receipts or ()]:
            seal_run(request.folder, plan, receipts)  # Another version wrote other bytes.
    return len(jobs)


def _convert(request: Request, agenda: Agenda, execute: Execute) -> tuple[int, bool]:
    """Run this process's share of the new run. Return its task count, and whether it is sealed."""
    folder = request.folder
    plan = agenda.unfinished
    if plan is None or plan.id != request.plan_id(agenda.new):
        plan = request.plan(agenda.new, agenda.sealed)
    with _turn(folder, f"{plan.work}/lock-{request.process_index}"):
        if agenda.clear:
            clear(folder, sparing=plan.work)
        plan = _freeze(request, plan)
        jobs = pending_jobs(request, plan, agenda.new) if plan.receipts is None else []
        try:
            for job in jobs:
                folder.remove(receipt_file(plan.work, job.task))  # It no longer holds.
            if jobs:
                execute(jobs)
        except FileNotFoundError:
            # The work folder is gone: another process has sealed this run, or has replaced it.
            if _current(folder, plan).receipts is None:
                raise
        receipts = read_receipts(folder, plan)
        if _current(folder, plan).receipts is None:
            if len(receipts) < len(plan.tasks):
                return len(jobs), False
            seal_run(folder, plan, [receipts[task] for task in range(len(plan.tasks))])
    return len(jobs), True


def _turn(folder: Folder, lock: str) -> contextlib.AbstractContextManager[object]:
    try:
        return folder.lock(lock, wait=False)
    except TimeoutError:
        logger.warning("%s: waiting for the same conversion in another process.", folder.name)
        return folder.lock(lock, wait=True)


def _freeze(request: Request, plan: Plan) -> Plan:
    """Store the plan, or return the equal one that is stored. Refuse if another is in the way."""
    folder = request.folder
    for _ in range(2):
        try:
            plan.write(folder, exclusive=True)
            return plan
        except FileExistsError:
            stored = read_plans(folder)[plan.run]
        if stored.id == plan.id:
            return stored
        if stored.receipts is not None or not _may_discard(request, stored):
            break
        discard_run(folder, stored)
    folder.remove(plan.work)
    raise CorpusError(
        f"{folder.name}: another conversion, with {difference(request, stored) or 'other inputs'}, "
        "has begun here. Let it finish or run it again, pass --overwrite to discard its work, "
        "or choose another --output."
    )


def _may_discard(request: Request, plan: Plan) -> bool:
    """Whether an unsealed run has stopped, and has no finished work that was not given up."""
    folder = request.folder
    for name in folder.names(plan.work):
        if name.startswith("lock-"):
            try:
                with folder.lock(f"{plan.work}/{name}", wait=False):
                    pass
            except TimeoutError:
                return False
    return request.overwrite or (folder.local and not read_receipts(folder, plan))


def _current(folder: Folder, plan: Plan) -> Plan:
    stored = read_plans(folder)[plan.run : plan.run + 1]
    if not stored or stored[0].id != plan.id:
        raise CorpusError(f"{folder.name}: another conversion has replaced this one meanwhile.")
    return stored[0]
