"""Trains a summarizer on rows in memory, follows it with a Keras callback, and calls it."""

import random
import string

import keras

import tfrl


def make_row():
    """Returns an article and its summary. Use your own rows here, or a DataFrame."""
    name = "".join(random.choices(string.ascii_lowercase, k=7)).capitalize()
    thing = random.choice(["apples", "boats", "cars", "drums"])
    return {"article": f"Today we saw {name} buy {thing}.", "summary": f"{name} has {thing}"}


class PrintLoss(keras.callbacks.Callback):
    """An experiment tracker's callback gets the same calls."""

    def on_train_batch_end(self, batch, logs=None):
        if batch % 25 == 0:
            print(f"Step {batch}: loss {logs['loss']:.3f}")


random.seed(0)
rows = [make_row() for _ in range(400)]

# The keywords are the flags of `tfrl train`. The run is saved in runs/shopping, and the same call
# resumes it.
trained = tfrl.train(rows, exp_name="shopping", max_iter=100, callbacks=[PrintLoss()])

summarizer = tfrl.Summarizer(trained.run_dir, beam_size=2)
summaries, scores = summarizer.summarize(["Today we saw Ada buy boats."], return_scores=True)
print(f"{summaries[0]} (log-probability per token {scores[0]:.2f})")
