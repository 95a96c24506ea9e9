"""Taking training back to the eval job's best checkpoint."""

import dataclasses
import logging

from tfrl.errors import InputError
from tfrl.run.checkpoints import Keeper
from tfrl.run.folder import check_links, locked, run_flags
from tfrl.summarizer.evaluation.best import BestModels
from tfrl.summarizer.runs import Run

_log = logging.getLogger(__name__)


def restore_best(run: Run) -> int:
    """Returns its step. The optimizer starts afresh, and the latest checkpoint is set aside."""
    if not (steps := BestModels(run.eval_folder).ranking()):
        raise InputError(
            f"The run {run.path} has no best checkpoint. Run `tfrl eval --once"
            f" {run_flags(run.path)}` first."
        )
    check_links(run.path)
    with locked(run.checkpoints.folder, "trainer"), locked(run.eval_folder, "eval job"):
        best = BestModels(run.eval_folder)
        checkpoint = best.keeper.read(steps[0])
        if latest := run.checkpoints.latest():
            aside = Keeper(run.checkpoints.folder / "superseded")
            aside.write(latest)
            _log.info("The latest checkpoint is kept as %s.", aside.path(latest.step))
        run.checkpoints.save(dataclasses.replace(checkpoint, note=checkpoint.note | {"last": True}))
        best.go_back_to(checkpoint.step)
    return checkpoint.step
