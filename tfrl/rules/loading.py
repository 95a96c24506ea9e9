"""Loads what answers the questions of `tfrl ask` and `tfrl serve`."""

import copy
import dataclasses
import logging
from pathlib import Path

from tfrl.errors import InputError
from tfrl.rules.ask import Answerer
from tfrl.rules.config import AnswerConfig, AnswerSources
from tfrl.rules.readers import read_labels
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rule_sets import RuleSetAnswerer, read_rules

_log = logging.getLogger(__name__)

AnyAnswerer = Answerer | RuleSetAnswerer


def load_answerer(
    run: Path, sources: AnswerSources, config: AnswerConfig, is_sweep: bool = False
) -> AnyAnswerer:
    """Returns a run's answerer. `is_sweep` is for the questions of `ask --all`."""
    model, files = Reasoner.read(run), sources.triples.files
    _log.info("Using epoch %d of %s.", model.epoch, run)
    if sources.graph:
        model = model.on_graph(Path(sources.graph), sources.triples)
    if sources.labels:
        model = model.labelled(read_labels(Path(sources.labels), files))
    if not sources.rules:
        return Answerer(model.sweeping() if is_sweep else model, config)
    rules = read_rules(Path(sources.rules), model.notation, files)
    if is_sweep:  # A rule without a condition presumes that its question has an answer.
        rules = [each for each in rules if each.rule.body or each.rule.constant < 0]
    if not rules:
        raise InputError(f"{sources.rules}: --all needs a rule with a condition. Add one.")
    return RuleSetAnswerer(model, rules, config)


def with_config(answerer: AnyAnswerer, config: AnswerConfig) -> AnyAnswerer:
    """Returns an answerer with other settings, which shares the model and its prepared rules."""
    if isinstance(answerer, Answerer):
        return dataclasses.replace(answerer, config=config)
    changed = copy.copy(answerer)
    changed.config = config
    return changed
