"""Lengths and steps that suit a corpus and a few minutes on a laptop."""

from typing import NamedTuple

# What the quick start's own corpus gets. Other corpora get about the same amount of arithmetic.
_ARTICLE, _SUMMARY, _MLE_STEPS, _ACTOR_CRITIC_STEPS, _WARM_UP_BATCHES = 56, 16, 720, 150, 60
_BATCH_SIZE, _EVAL_EXAMPLES = 32, 1000
_LONGEST_ARTICLE, _LONGEST_SUMMARY = 160, 64
_MOST_EPOCHS = 12
_FEWEST_STEPS = 20


class Sizes(NamedTuple):
    lengths: dict[str, int]  # As `train`'s flags.
    batch_size: int
    mle_steps: int
    actor_critic_steps: int
    warm_up_batches: int
    eval_examples: int


def sizes(examples: int, article_tokens: dict[str, int], abstract_tokens: dict[str, int]) -> Sizes:
    """The token counts are the percentiles that `prepare` reports."""
    summary = min(abstract_tokens["p95"] + 1, _LONGEST_SUMMARY)
    article = min(article_tokens["p95"], max(_ARTICLE, 3 * summary), _LONGEST_ARTICLE)
    batch_size = _BATCH_SIZE if summary <= 2 * _SUMMARY else _BATCH_SIZE // 2
    cost = batch_size * _work(article, summary) / (_BATCH_SIZE * _work(_ARTICLE, _SUMMARY))
    share = min(1 / cost, _MOST_EPOCHS * examples / (batch_size * _MLE_STEPS), 1.5)
    steps = (_MLE_STEPS, _ACTOR_CRITIC_STEPS, _WARM_UP_BATCHES)
    mle, actor_critic, warm_up = (max(_FEWEST_STEPS, round(share * count)) for count in steps)
    eval_examples = round(_EVAL_EXAMPLES * _work(_ARTICLE, _SUMMARY) / _work(article, summary))
    lengths = {
        "max_enc_steps": article,
        "max_dec_steps": summary,
        "min_dec_steps": abstract_tokens["p5"],
    }
    return Sizes(lengths, batch_size, mle, actor_critic, warm_up, eval_examples)


def _work(article: int, summary: int) -> float:
    """Encoder, decoder and attention, in proportion to their measured times."""
    return article + 4 * summary + article * summary / 14
