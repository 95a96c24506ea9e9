import numpy as np
import tensorflow as tf

from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.training.checkpoints import Checkpoint, CheckpointManager


def offer(folder, step, loss, rouge=0.0, metric="loss", objective="MLE"):
    """Through a new instance each time, as after a restart."""
    best = BestCheckpoints(folder)
    best.rank_by(metric)
    checkpoint = Checkpoint(step, {"w": np.float32([step])}, {})
    best.offer(checkpoint, objective, {"loss": loss, "rougeL": rouge})
    return BestCheckpoints(folder)


def test_the_best_three_survive_restarts(tmp_path):
    for step, loss in enumerate([5.0, 1.0, 4.0, 2.0, 6.0, 3.0, 7.0], 1):
        best = offer(tmp_path, step, loss)
    assert best.ranking() == best.checkpoints.steps() == [2, 4, 6]
    assert best.state.last_step == 7
    assert tf.train.latest_checkpoint(tmp_path, "checkpoint_best").endswith("bestmodel-2")
    assert (best.state.since_best, offer(tmp_path / "other", 1, 9.0).state.since_best) == (5, 0)
    assert best.checkpoints.read(2).arrays["w"] == [2]


def test_a_job_by_loss_loses_none_of_the_best_by_rouge(tmp_path):
    for step, rouge in enumerate([30.0, 40.0, 10.0, 20.0], 1):
        offer(tmp_path, step, 9.0, rouge, "rougeL")
    for step in (5, 6, 7):
        best = offer(tmp_path, step, 1 / step)
    assert best.deciding_metric == "rougeL"
    assert (best.ranking(), best.ranking("loss")) == ([2, 1, 4], [7, 6, 5])
    assert best.checkpoints.steps() == [1, 2, 4, 5, 6, 7]


def test_a_new_objective_starts_afresh_and_sets_the_old_best_aside(tmp_path):
    offer(tmp_path, 1, 1.0)
    offer(tmp_path, 2, 2.0)
    best = offer(tmp_path, 3, 9.0, objective="actor-critic")
    assert best.ranking() == best.checkpoints.steps() == [3]
    assert CheckpointManager(tmp_path / "earlier", "bestmodel").steps() == [1, 2]
