"""Changes a layer of the pointer-generator, and trains it with a loop of your own."""

import random
import string

import keras
import tensorflow as tf

from tfrl import models


class DeepOutput(models.PointerGenerator):
    """A pointer-generator with a two-layer network, not a linear one, before its softmax."""

    def make_layer(self, name, default):
        if name != "decoder_output":
            return default
        layers = [keras.layers.Dense(64, activation="gelu"), keras.layers.Dense(default.units)]
        return keras.Sequential(layers, name=name)


def make_pair():
    """Returns an article and its summary. Every name is new, so the model must learn to copy."""
    name = "".join(random.choices(string.ascii_lowercase, k=7)).capitalize()
    thing = random.choice(["apples", "boats", "cars", "drums"])
    return f"Today we saw {name} buy {thing}.", f"{name} has {thing}"


keras.utils.set_random_seed(0)
pairs = [make_pair() for _ in range(320)]
tokenizer = models.WordTokenizer.from_pairs(pairs)
dataset = models.make_dataset(pairs, tokenizer, max_dec_steps=4)

model = DeepOutput(tokenizer.vocab_size, hidden_dim=32, emb_dim=16, dropout=0.1)
optimizer = keras.optimizers.Adam(0.01, global_clipnorm=2.0)
optimizer.build(model.trainable_variables)


@tf.function(jit_compile=True)
def train_step(inputs, target):
    with tf.GradientTape() as tape:
        log_probs = model(inputs, training=True)
        loss = tf.reduce_mean(models.negative_log_likelihood(target, log_probs))
        total = loss + sum(model.losses)  # The coverage loss.
    optimizer.apply(tape.gradient(total, model.trainable_variables))
    return loss


for epoch in range(1, 6):
    losses = [train_step(*batch) for batch in dataset.shuffle(len(pairs)).batch(16)]
    print(f"Epoch {epoch}: loss {tf.reduce_mean(losses):.3f}")

print(*models.summarize(model, tokenizer, ["Today we saw Ada buy boats."]))
