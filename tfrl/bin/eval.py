"""Score each of a run's checkpoints on validation data as it appears, and keep the best three.

It exits when training has ended, and goes on where it was when started again."""

import dataclasses
from typing import Any

from tfrl.bin.flags import Given
from tfrl.run.devices import start_tensorflow
from tfrl.run.signals import stop_requests
from tfrl.settings import Settings
from tfrl.summarizer.config import EvalConfig, EvalJob, Lengths

FROM_RUN = (*EvalConfig().flat(), *Lengths().flat())


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    job: EvalJob = EvalJob()
    evaluation: EvalConfig = EvalConfig()
    lengths: Lengths = Lengths()


def run(options: Options, given: Given) -> dict[str, Any]:
    start_tensorflow()
    from tfrl.summarizer.evaluator import evaluate

    with stop_requests() as stop:
        result = evaluate(options.job, given.values, stop)
    print(
        f"Step {result['step']}: loss {result['loss']:.3f}, ROUGE-L {result['rougeL']:.2f}."
        f" The best is step {result['best_step']}."
    )
    return result
