"""Do Q-values come true? An actor-critic run's critic against its actor's samples on held-out text.

Steps are sorted into fifths by Q, and each fifth's mean Q stands beside the reward that followed.
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np

from tfrl.training.devices import start_tensorflow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, type=Path)
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    start_tensorflow(gpu=0)
    import tensorflow as tf

    from tfrl.critic.config import CriticAddress
    from tfrl.critic.local_server import ReadOnlyCritic
    from tfrl.critic.types import Episodes
    from tfrl.summarizer import critic_features
    from tfrl.summarizer.actor_critic import act
    from tfrl.summarizer.data import DataLoader
    from tfrl.summarizer.run import SummarizerRun
    from tfrl.text.config import CorpusOptions
    from tfrl.text.dataset import Dataset
    from tfrl.text.tokenized import TokenizedCorpus

    run = SummarizerRun(options.model)
    config, dataset = run.config, Dataset(run.data_path, CorpusOptions())
    model = run.load_model(run.choose(prefer_best=False).checkpoint)
    tokens = TokenizedCorpus.from_examples(dataset.examples(options.split), dataset.pretokenized)
    schema = critic_features.schema(model, config)
    sample = tf.function(lambda *inputs: act(model, schema, 1, *inputs)[2])
    generator = np.random.default_rng(0)
    rows = []
    with contextlib.closing(ReadOnlyCritic(run.path, schema, CriticAddress())) as critic:
        for batch in DataLoader(run.tokenizer, tokens, config.decoding.lengths).in_order():
            noise = generator.random(batch.tensors.target.shape, np.float32)
            episodes = Episodes(*(x.numpy()[: batch.size] for x in sample(batch.tensors, noise)))
            real = np.arange(noise.shape[1]) < episodes.lengths[:, None]
            columns = [np.cumsum((episodes.rewards * real)[:, ::-1], 1)[:, ::-1]]
            for asked in (episodes, episodes._replace(candidate_rewards=None)):
                q = critic.estimate(asked).q
                columns.append(np.take_along_axis(q, episodes.taken[..., None], -1)[..., 0])
            rows.append(np.stack(columns, -1)[real])

    followed, *estimates = np.concatenate(rows).T
    for name, q in zip(("With the reference", "Without it"), estimates, strict=True):
        explained = 1 - np.mean((q - followed) ** 2) / followed.var()
        print(f"{name}: R² {explained:.2f} over {len(q):,} steps")
        for fifth in np.array_split(np.argsort(q), 5):
            print(f"  Q {q[fifth].mean():6.3f}   followed {followed[fifth].mean():6.3f}")


if __name__ == "__main__":
    main()
