"""The compositional recursive learner of Chang et al. (arXiv:1807.04640), and its episodes.

A controller reads an expression, and picks a module to apply to it. A *reducer* turns three
adjacent tokens into one, and a *translator* changes every token. Tokens stay probability vectors,
so the answer's loss reaches every module of the chain.

Action 0 stops and action 1 is the identity. The translators follow, and then each reducer at the
first window, each reducer at the second window, and so on.

Shapes: S steps, B episodes, L positions, V tokens, R reducers, A actions, H units.
"""

from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tfrl.applications.recursive_learner import data
from tfrl.applications.recursive_learner.config import MAX_TERMS, ModelConfig
from tfrl.applications.recursive_learner.data import LANGUAGES, NUM_SYMBOLS, WINDOW, Problems
from tfrl.errors import InputError
from tfrl.nn.dropout import Seeds, gumbel
from tfrl.nn.ops import dense, scan
from tfrl.nn.rnn import BidirectionalGRU
from tfrl.training.compiling import compiled

STOP, IDENTITY, FIRST_TRANSLATOR = 0, 1, 2
_STOP_KIND, _TRANSLATE_KIND, _REDUCE_KIND = range(3)
_TOKEN_UNITS = 42
_REDUCER_UNITS = WINDOW * _TOKEN_UNITS
_BASELINE_UNITS = 64
_MASKED_LOGIT = -1e9
_PREFERENCE = 3.0  # Added to the logit of a target language's own translator.


class Expression(NamedTuple):
    """A batch of expressions, as the modules have rewritten them so far."""

    vectors: tf.Tensor  # [B, L, V] probabilities, and zeros on padding.
    lengths: tf.Tensor  # [B]
    logits: tf.Tensor  # [B, V] of the last module. With one token left, they are that token's.


class ControllerInput(NamedTuple):
    """What the controller, its critic and the baseline read."""

    vectors: tf.Tensor  # [B, L, V]
    lengths: tf.Tensor  # [B]
    targets: tf.Tensor  # [B], the language that the answer is wanted in.


class ModuleBank(keras.Layer):
    """All reducers and translators. Each kind's weights are stacked along a first axis."""

    def __init__(
        self, config: ModelConfig, num_tokens: int, seed: keras.random.SeedGenerator
    ) -> None:
        super().__init__(name="modules")
        self.num_reducers, self.num_translators = config.reducers, config.translators
        self.num_tokens, self.first_reducer = num_tokens, FIRST_TRANSLATOR + config.translators
        self.translator_gain = config.translator_gain

        def stacked_dense(name: str, shape: tuple[int, ...], bound: float) -> list[keras.Variable]:
            # `add_weight` would put this layer's name before the paths that checkpoints have.
            kernel = keras.random.uniform(shape, -bound, bound, seed=seed)
            return [
                keras.Variable(kernel, name=f"{name}_kernel"),
                keras.Variable(tf.zeros([shape[0], shape[2]]), name=f"{name}_bias"),
            ]

        count, units, bound = config.reducers, _REDUCER_UNITS, _REDUCER_UNITS**-0.5
        # Only one input of a token's vector is on at a time, so its weights start large.
        self.reducer_token = stacked_dense("reducer_token", (count, num_tokens, _TOKEN_UNITS), 1.0)
        self.reducer_hidden = stacked_dense("reducer_hidden", (count, units, units), bound)
        self.reducer_output = stacked_dense("reducer_output", (count, units, num_tokens), bound)
        if config.translators:
            shape = config.translators, num_tokens, num_tokens
            self.translator = stacked_dense("translator", shape, 1.0)
        self.built = True

    def embed(self, tokens: tf.Tensor) -> Expression:
        """Returns the one-hot form of tokens [B, L], in which -1 is padding."""
        vectors = tf.one_hot(tokens, self.num_tokens)
        lengths = tf.reduce_sum(tf.cast(tokens >= 0, tf.int32), 1)
        return Expression(vectors, lengths, tf.zeros_like(vectors[:, 0]))

    def call(self, state: Expression, actions: tf.Tensor) -> Expression:
        """Applies actions [B]. Stopping, the identity and reducing one token change nothing."""
        actions.shape.assert_has_rank(1)
        reduces = (actions >= self.first_reducer) & (state.lengths >= WINDOW)
        state = _where(reduces, self._reduce(state, actions - self.first_reducer), state)
        if not self.num_translators:
            return state
        translates = (actions >= FIRST_TRANSLATOR) & (actions < self.first_reducer)
        return _where(translates, self._translate(state, actions - FIRST_TRANSLATOR), state)

    def _reduce(self, state: Expression, choices: tf.Tensor) -> Expression:
        starts, positions = choices[:, None] // self.num_reducers, tf.range(state.vectors.shape[1])
        window = tf.one_hot(starts + tf.range(WINDOW), state.vectors.shape[1]) @ state.vectors
        kernel, bias = self.reducer_token
        hidden = tf.einsum("bwv,rvh->rbwh", window, kernel) + bias[:, None, None]
        hidden = tf.reshape(hidden, [self.num_reducers, -1, _REDUCER_UNITS])
        for kernel, bias in (self.reducer_hidden, self.reducer_output):
            hidden = tf.nn.relu(hidden) @ kernel + bias[:, None]
        chosen = tf.one_hot(choices % self.num_reducers, self.num_reducers, axis=0)[..., None]
        logits = tf.reduce_sum(chosen * hidden, 0)
        shifted = tf.pad(state.vectors[:, WINDOW - 1 :], [[0, 0], [0, WINDOW - 1], [0, 0]])
        rest = tf.where((positions == starts)[..., None], tf.nn.softmax(logits)[:, None], shifted)
        vectors = tf.where((positions < starts)[..., None], state.vectors, rest)
        return Expression(vectors, state.lengths - (WINDOW - 1), logits)

    def _translate(self, state: Expression, choices: tf.Tensor) -> Expression:
        chosen = tf.one_hot(choices, self.num_translators)
        kernel, bias = (tf.tensordot(chosen, weight.value, 1) for weight in self.translator)
        # Through a weak translator, a reducer learns to give one token for several digits.
        logits = self.translator_gain * state.vectors @ kernel + bias[:, None]
        mask = tf.sequence_mask(state.lengths, state.vectors.shape[1], tf.float32)[..., None]
        return Expression(mask * tf.nn.softmax(logits), state.lengths, logits[:, 0])


def _where(condition: tf.Tensor, new: Expression, old: Expression) -> Expression:
    return Expression(
        tf.where(condition[:, None, None], new.vectors, old.vectors),
        tf.where(condition, new.lengths, old.lengths),
        tf.where(condition[:, None], new.logits, old.logits),
    )


class ExpressionEncoder(keras.Layer):
    """A bidirectional GRU over an expression, with a linear head on its two final states."""

    def __init__(
        self, name: str, languages: int, units: int, outputs: int, seed: keras.random.SeedGenerator
    ) -> None:
        super().__init__(name=name)
        self.num_languages = languages
        inputs, large = (NUM_SYMBOLS + 1) * languages, keras.initializers.RandomUniform(-1, 1, seed)
        self.projection = dense(f"{name}_input", inputs, 2 * units, kernel_initializer=large)
        self.gru = BidirectionalGRU(name, 2 * units, units, keras.initializers.GlorotUniform(seed))
        self.head = dense(f"{name}_head", 2 * units, outputs, kernel_initializer="zeros")
        self.built = True

    def call(self, inputs: ControllerInput) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the head's outputs [B, outputs], and each position's states [L, B, 2H]."""
        vectors = tf.transpose(inputs.vectors, [1, 0, 2])
        targets = tf.one_hot(inputs.targets, self.num_languages)
        features = tf.concat([vectors, tf.tile(targets[None], [vectors.shape[0], 1, 1])], -1)
        states, final = self.gru(self.projection(features), inputs.lengths)
        return self.head(final), states


class Controller(keras.Layer):
    """The policy. It chooses a kind of action, and then a translator, or a reducer and a window.

    If it sees both languages from the start, it learns one way for each pair, and has none for a
    new pair. With `translates_last`, it must reduce in the same way for every target language. Each
    of those then starts with a preference for another translator, or several would share one.
    """

    def __init__(
        self, config: ModelConfig, num_languages: int, seed: keras.random.SeedGenerator
    ) -> None:
        super().__init__(name="controller")
        self.num_translators = config.translators
        self.translates_last = (
            config.translate_last and config.translators > 0 and num_languages > 1
        )
        units, outputs = config.hidden_size, 3 + 1 + config.translators  # Kinds, identity, others.
        self.encoder = ExpressionEncoder("controller", num_languages, units, outputs, seed)
        self.windows = dense("windows", 2 * units, config.reducers, kernel_initializer="zeros")
        self.built = True

    def call(self, inputs: ControllerInput) -> tf.Tensor:
        """Returns each action's log-probability [B, A]: its kind's plus its second choice's."""
        preferences = 0.0
        if self.translates_last:
            inputs = inputs._replace(targets=tf.where(inputs.lengths == 1, inputs.targets, -1))
            own_translator = tf.one_hot(inputs.targets, self.num_translators, _PREFERENCE)
            preferences = tf.pad(own_translator, [[0, 0], [1, 0]])  # The identity comes first.
        outputs, states = self.encoder(inputs)
        kinds = tf.nn.log_softmax(outputs[:, :3])[..., None]
        logits = tf.transpose(self.windows(states[1:-1]), [1, 0, 2])  # [B, windows, R]
        num_windows, num_reducers = inputs.vectors.shape[1] - WINDOW + 1, logits.shape[2]
        # A single token has no window, and one way to waste a step on reducing it.
        num_allowed = tf.maximum((inputs.lengths - WINDOW + 1) * num_reducers, 1)
        logits = tf.reshape(logits, [-1, num_windows * num_reducers])
        logits = tf.where(tf.sequence_mask(num_allowed, logits.shape[1]), logits, _MASKED_LOGIT)
        translating = kinds[:, _TRANSLATE_KIND] + tf.nn.log_softmax(outputs[:, 3:] + preferences)
        reducing = kinds[:, _REDUCE_KIND] + tf.nn.log_softmax(logits)
        return tf.concat([kinds[:, _STOP_KIND], translating, reducing], -1)


class Episodes(NamedTuple):
    """A batch of episodes. What an array holds beyond an episode's `steps` has no meaning."""

    vectors: tf.Tensor  # [S, B, L, V] before each action.
    lengths: tf.Tensor  # [S, B]
    actions: tf.Tensor  # [S, B]
    log_probs: tf.Tensor  # [S, B] of those actions.
    steps: tf.Tensor  # [B], how many actions were taken.
    stopped: tf.Tensor  # [B], whether it stopped in time with one token left.
    solved: tf.Tensor  # [B], whether that token is the answer.


@keras.saving.register_keras_serializable("tfrl")
class RecursiveLearner(keras.Model):
    """The modules, their controller and its critic, and a baseline that answers directly."""

    def __init__(
        self, config: ModelConfig, num_languages: int, seed: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.config, self.num_languages, self.seed = config, num_languages, seed
        rng, tokens = keras.random.SeedGenerator(seed), NUM_SYMBOLS * num_languages
        self.modules = ModuleBank(config, tokens, rng)
        self.controller = Controller(config, num_languages, rng)
        self.critic = ExpressionEncoder("critic", num_languages, config.hidden_size, 1, rng)
        self.baseline = ExpressionEncoder("baseline", num_languages, _BASELINE_UNITS, tokens, rng)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        sizes = {"config": self.config.flat(), "num_languages": self.num_languages}
        return {**super().get_config(), **sizes, "seed": self.seed}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "config": ModelConfig.from_flat(config["config"])})

    def call(self, problems: Problems, seeds: Seeds | None = None) -> Episodes:
        """Plays one episode per problem. It samples with `seeds`, and is greedy without them."""
        start = self.modules.embed(problems.tokens)
        limits, max_steps = _step_limit(start.lengths), _step_limit(problems.tokens.shape[1])
        templates = start.vectors, start.lengths, start.lengths, start.logits[:, 0]
        records = [tf.TensorArray(x.dtype, max_steps, element_shape=x.shape) for x in templates]

        def act(
            time: tf.Tensor, state: Expression, steps: tf.Tensor, stopped: tf.Tensor, records: Any
        ) -> Any:
            is_live = ~stopped & (steps < limits)
            inputs = ControllerInput(state.vectors, state.lengths, problems.targets)
            log_policy = self.controller(inputs)
            noise = 0.0 if seeds is None else gumbel(seeds, time, tf.shape(log_policy))
            actions = tf.where(is_live, tf.argmax(log_policy + noise, -1, tf.int32), IDENTITY)
            log_probs = tf.gather(log_policy, actions, batch_dims=1)
            step = state.vectors, state.lengths, actions, log_probs
            records = [record.write(time, x) for record, x in zip(records, step, strict=True)]
            stopped |= (actions == STOP) & (state.lengths == 1)
            steps += tf.cast(is_live, tf.int32)
            return time + 1, self.modules(state, actions), steps, stopped, records

        _, last, steps, stopped, records = tf.while_loop(
            lambda _, state, steps, stopped, records: tf.reduce_any(~stopped & (steps < limits)),
            act,
            (0, start, tf.zeros_like(limits), tf.zeros_like(limits, tf.bool), records),
            maximum_iterations=max_steps,
        )
        is_right = tf.argmax(last.vectors[:, 0], -1, tf.int32) == problems.answers
        vectors, lengths, actions, log_probs = (record.stack() for record in records)
        return Episodes(vectors, lengths, actions, log_probs, steps, stopped, stopped & is_right)

    def answer_losses(self, problems: Problems, actions: tf.Tensor) -> tf.Tensor:
        """Returns the answer's cross-entropy [B] through the modules that actions [S, B] chose.

        It is zero for an episode that is not left with a single token, or that should have
        translated that token and did not.
        """
        start = self.modules.embed(problems.tokens)
        last, lengths = scan(lambda x, action: (self.modules(x, action), x.lengths), start, actions)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(problems.answers, last.logits)
        is_scored = last.lengths == 1
        if self.controller.translates_last:  # A reducer cannot know the answer's language.
            translates = (actions >= FIRST_TRANSLATOR) & (actions < self.modules.first_reducer)
            is_scored &= tf.reduce_any(translates & (lengths == 1), 0)
        return tf.where(is_scored, losses, 0.0)

    def baseline_logits(self, problems: Problems) -> tf.Tensor:
        """Returns the logits [B, V] of the baseline's answer, which uses no module."""
        start = self.modules.embed(problems.tokens)
        return self.baseline(ControllerInput(start.vectors, start.lengths, problems.targets))[0]


def _step_limit(num_tokens: tf.Tensor) -> tf.Tensor:
    """Returns 2k + 4 for an expression of k terms."""
    return num_tokens + 5


class Tracer:
    """Solves one expression at a time with the greedy policy, and describes each step in words."""

    def __init__(self, model: RecursiveLearner) -> None:
        self._modules, self._languages = model.modules, LANGUAGES[: model.num_languages]
        self._play = compiled(lambda problems: model(problems))

    def __call__(self, text: str, target: str) -> dict[str, Any]:
        """Returns the steps, the model's answer (None if it ran out of steps) and the right one.

        An `=` and what follows it are ignored. An empty `target` means the expression's language.
        """
        symbols, source = data.parse(text.partition("=")[0])
        target, terms = target or LANGUAGES[source], data.count_terms(symbols)
        for name in (LANGUAGES[source], target):
            if name not in self._languages:
                raise InputError(
                    f"The run knows {', '.join(self._languages)}, but not {name}. Use one of"
                    " those, or train with a higher --nlang."
                )
        if terms > MAX_TERMS:
            raise InputError(f"The expression has {terms} terms. Give at most {MAX_TERMS}.")
        pair = data.LanguagePair(source, LANGUAGES.index(target))
        problem = data.make_problems([[*symbols, data.calculate(symbols)]], [pair], terms)
        episode = Episodes(*map(np.asarray, self._play(problem)))
        steps = [self._describe_step(episode, time) for time in range(episode.steps[0])]
        answer = steps[-1]["expression"] if episode.stopped[0] else None
        return {"steps": steps, "answer": answer, "expected": data.WORDS[problem.answers[0]]}

    def _describe_step(self, episode: Episodes, time: int) -> dict[str, Any]:
        tokens = episode.vectors[time, 0, : episode.lengths[time, 0]].argmax(-1).tolist()
        return {
            "expression": data.detokenize(tokens),
            "action": self._describe_action(int(episode.actions[time, 0]), tokens),
            "probability": float(np.exp(episode.log_probs[time, 0])),
        }

    def _describe_action(self, action: int, tokens: list[int]) -> str:
        if action == STOP:
            return "stop" if len(tokens) == 1 else "stop, too early"
        if action == IDENTITY:
            return "identity"
        if action < self._modules.first_reducer:
            return f"translator {action - FIRST_TRANSLATOR + 1}"
        if len(tokens) < WINDOW:
            return "reduce, with nothing left"
        start, reducer = divmod(action - self._modules.first_reducer, self._modules.num_reducers)
        return f"reducer {reducer + 1} on {data.detokenize(tokens[start : start + WINDOW])}"
