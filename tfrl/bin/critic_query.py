"""Show the likeliest next words of a summary, each with the critic's Q-value.

Q is the reward (by default LCS F1, from 0 to 1) that the summary is expected to gain from that word
on. Without --reference, the critic estimates Q without knowing the reference summary."""

from typing import Any

from tfrl.critic.config import CriticAddress
from tfrl.critic.local_server import find_server
from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.summarizer.jobs import ModelChoice
from tfrl.training.devices import start_tensorflow

COMMON_FLAGS = "article prefix reference top_k by_q json model critic_address"


class Options(Settings):
    choice: ModelChoice = ModelChoice()
    server: CriticAddress = CriticAddress()
    article: str = setting("", "The text that is being summarized.")
    prefix: str = setting(
        "", "The start of the summary. The command lists words that could follow it."
    )
    reference: str = setting("", "The reference summary, if it is known.")
    top_k: int = setting(10, "How many words to show.", at_least=1, at_most=1000)
    by_q: bool = setting(
        False, "Show the words with the highest Q instead. This needs a vocabulary-wide critic."
    )


def run(options: Options, given: Given) -> dict[str, Any]:
    require(article=options.article)
    start_tensorflow()
    from tfrl.summarizer.guided_decoding import next_tokens
    from tfrl.summarizer.run import SummarizerRun

    run_dir = SummarizerRun(options.choice.path)
    model = run_dir.load_model(run_dir.choose(options.choice.prefers_best).checkpoint)
    server = find_server(options.server, run_dir.path)
    texts = options.article, options.prefix, options.reference
    actions = next_tokens(run_dir, model, server, *texts, options.top_k, options.by_q)
    width = max(len("word"), *(len(action.token) for action in actions))
    print(f"{'word':{width}}  probability       Q")
    for action in actions:
        print(f"{action.token:{width}}  {action.probability:11.4f}  {action.q:6.3f}")
    return {"actions": [action._asdict() for action in actions]}
