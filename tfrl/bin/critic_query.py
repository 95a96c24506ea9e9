"""Show the likeliest next words of a summary, each with the critic's Q-value.

Q is the reward (by default LCS F1, from 0 to 1) that the summary is expected to gain from that word
on. Without --reference, it is an average over the references that the article could have."""

import dataclasses
from typing import Any

from tfrl.critic.config import CriticAddress
from tfrl.critic.local_server import find_server
from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import ModelChoice
from tfrl.training.devices import start_tensorflow


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    choice: ModelChoice = ModelChoice()
    server: CriticAddress = CriticAddress()
    article: str = setting("", "The text that is being summarized.")
    prefix: str = setting("", "The summary so far.")
    reference: str = setting("", "The right summary, if it is known.")
    top_k: int = setting(10, "How many words to show.", at_least=1, at_most=1000)
    by_q: bool = setting(False, "Take the words with the highest Q, from a vocabulary-wide critic.")


def run(options: Options, given: Given) -> dict[str, Any]:
    require(article=options.article)
    start_tensorflow()
    from tfrl.summarizer.guided_decoding import Question, next_words
    from tfrl.summarizer.run import SummarizerRun

    folder, server = SummarizerRun(options.choice.path), options.server
    model = folder.load_model(folder.choose(options.choice.prefers_best).checkpoint)
    server = find_server(server, folder.path)
    question = Question(
        options.article, options.prefix, options.reference, options.top_k, options.by_q
    )
    actions = next_words(folder, model, question, server)
    width = max(len("word"), *(len(action.token) for action in actions))
    print(f"{'word':{width}}  probability       Q")
    for action in actions:
        print(f"{action.token:{width}}  {action.probability:11.4f}  {action.q:6.3f}")
    return {"actions": [action._asdict() for action in actions]}
