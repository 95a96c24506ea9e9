"""Do `ask`'s confidences match the share of right answers? Measured on a run's test triples.

Answers that the graph or the validation set states are left out, as in filtered ranks. An answer is
right if it is a test triple, so a true link that no split lists counts as wrong.
"""

import argparse
import dataclasses
import itertools
from pathlib import Path

import numpy as np

from tfrl.rules import dataset
from tfrl.rules.ask import Answerer
from tfrl.rules.config import AnswerConfig, DataConfig
from tfrl.rules.graph import Questions
from tfrl.rules.questions import OPEN, every_question
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.run import RuleRun, load_dataset

_EDGES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.01)


def report(title: str, answerer: Answerer, asked: Questions, data: dataset.GraphDataset) -> None:
    found = [
        (asked.queries[number], asked.starts[number], data.entities.ids[a.entity], a.confidence)
        for number, answers in answerer.answer(asked)
        for a in answers
    ]
    *columns, confidences = map(np.array, zip(*found, strict=True))
    links = Questions(*columns)
    right = data.graph(data.splits["test"]).contains(links)
    counted, error = right | ~data.known.contains(links), 0.0
    print(f"{title}\n  confidence   answers    mean   right")
    for low, high in itertools.pairwise(_EDGES):
        inside = counted & (low <= confidences) & (confidences < high)
        if inside.any():
            mean, share = confidences[inside].mean(), right[inside].mean()
            error += abs(mean - share) * inside.sum() / counted.sum()
            print(f"  {low:.1f} to {high:.1f} {inside.sum():9,}   {mean:.3f}   {share:.3f}")
    print(f"  Expected calibration error: {error:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="A `neural-lp` run's folder.")
    folder = parser.parse_args().model
    run = RuleRun(folder)
    data = load_dataset(DataConfig.from_flat(run.stored_flags()), run.checkpoints.latest(only=()))
    # The run's own graph may hold the test triples, if they were cut from one file.
    model = Reasoner.read(folder)
    model = dataclasses.replace(model, triples=data.test_edges)

    test = data.questions(data.splits["test"])
    queries, starts = np.unique(np.stack([test.queries, test.starts]), axis=1)
    asked = Questions(queries, starts, np.full(len(starts), OPEN))
    best = Answerer(model, AnswerConfig(known=False, max_proofs=1))
    report("The ten best answers to each test question", best, asked, data)
    config = AnswerConfig(known=False, max_proofs=1, top_k=0, min_confidence=0.5)
    sure = Answerer(model.sweeping(), config)
    report("Every new link, as --all lists them", sure, every_question(model, ""), data)


if __name__ == "__main__":
    main()
