"""The service's `Ask`, which a rule model answers. It needs no TensorFlow."""

import threading
from typing import Any

from tfrl.errors import InputError
from tfrl.protos.serving.v1 import serving_pb2 as pb
from tfrl.rules.config import AnswerConfig
from tfrl.rules.graph import Questions
from tfrl.rules.loading import AnyAnswerer, with_config
from tfrl.rules.proofs import Answer, Proof, RuleProof
from tfrl.rules.questions import question
from tfrl.serving.batching import Batcher
from tfrl.serving.config import ServingConfig, check_range, with_request

_MOST_NAMES_TO_SUGGEST = 20_000  # Among more, finding similar ones would hold up other calls.
_LONGEST_NAME_TO_SUGGEST = 100


class RuleCalls:
    """Answers questions as `tfrl ask` does."""

    def __init__(self, answerer: AnyAnswerer, config: ServingConfig) -> None:
        self._answerer, self._config = answerer, config
        defaults, most = answerer.config, config.max_top_k
        self._defaults = defaults.overridden(
            {"top_k": min(defaults.top_k, most), "max_proofs": min(defaults.max_proofs, most)}
        )
        self.batcher = Batcher(self._answer, config.batch_size)
        self.methods = {"Ask": self._ask}

    def close(self) -> None:
        """Does nothing, since the model is only in memory."""

    def _ask(self, request: pb.AskRequest, abandoned: threading.Event) -> pb.AskResponse:
        config, model = with_request(self._defaults, request), self._answerer.model
        for name in ("top_k", "max_proofs"):
            check_range(config.flat(), name, self._config.max_top_k, "max_top_k")
        if not request.relation:
            raise InputError("The request has no relation. Give the one to ask about.")
        names = request.head, request.relation, request.tail
        suggest = len(model.entities) <= _MOST_NAMES_TO_SUGGEST
        suggest &= max(map(len, names)) <= _LONGEST_NAME_TO_SUGGEST
        [answers] = self.batcher(config, [question(model, *names, "Ask", suggest)], abandoned)
        return pb.AskResponse(answers=map(_packed, answers))

    def _answer(self, config: AnswerConfig, asked: list[Questions]) -> list[list[Answer]]:
        questions = Questions.concatenate(asked)
        found = dict(with_config(self._answerer, config).answer(questions))
        return [found[index] for index in range(len(asked))]


def _packed(answer: Answer) -> pb.Answer:
    def fields(proof: Proof | RuleProof) -> dict[str, Any]:
        path = [pb.Triple(head=head, relation=name, tail=tail) for head, name, tail in proof.path]
        return proof._asdict() | {"path": path}

    values = answer._asdict()
    values["proofs"] = [pb.Proof(**fields(proof)) for proof in answer.proofs]
    values["rules"] = [pb.RuleProof(**fields(rule)) for rule in answer.rules]
    return pb.Answer(**values)
