"""Neural-LP and DRUM as their papers state them: dense, in float64, one question at a time."""

import itertools

import numpy as np
from scipy.special import expit, softmax

from tfrl.rules.scores import Attention


def random_triples(rng, entities, relations, count):
    """Distinct, with self-loops and parallel edges among them."""
    cells = rng.choice(entities * relations * entities, count, replace=False)
    return np.stack(np.unravel_index(cells, (entities, relations, entities)), 1)


def matrices(triples, entities, relations):
    """[2R + 1, E, E]: the relations, their transposes and the identity."""
    stack = np.zeros((relations, entities, entities))
    for head, relation, tail in triples:
        stack[relation, head, tail] = 1
    return np.concatenate([stack, stack.swapaxes(1, 2), np.eye(entities)[None]])


def scores(stack, operators, memories, start, config):
    """operators: [L, H, 2R + 1]; memories: [H + 1, H + 1] -> [E]."""
    total = 0
    for steps in operators:
        held = [np.eye(stack.shape[1])[start]]
        for step, weights in enumerate(steps):
            before = memories[step, : step + 1] @ held
            reached = np.einsum("k,kij,j->i", weights[:-1], stack[:-1], before)
            reached[start] *= not config.avoid_start
            reached += weights[-1] * before
            held.append(reached if config.no_norm else reached / max(reached.sum(), config.thr))
        total = total + memories[-1] @ held
    return total


def constant_scores(stack, weights, query, start):
    """Tries every rule with constants for every answer. weights: [2, 4 + 2R + 1] -> [E]."""
    operators, entities = len(stack) - 1, stack.shape[1]
    inverse, total = (query + operators // 2) % operators, np.zeros(entities)

    def weight(way, operator, support, pairs, head):
        precision = support / (pairs + 5)
        features = [*np.log([precision, support, head.sum()]), 4 * precision]
        return np.exp(weights[way, :4] @ features + weights[way, 4 + operator])

    for answer in range(entities):
        if (askers := stack[inverse, :, answer]).any():
            total[answer] += weight(0, operators, askers.sum(), stack[query].any(0).sum(), askers)
        for way, (head, holder) in enumerate(
            [((inverse, answer), start), ((query, start), answer)]
        ):
            concluded = stack[head[0], :, head[1]]
            for operator, constant in itertools.product(range(operators), range(entities)):
                body = stack[operator, :, constant]
                if (operator, constant) != head and body[holder] and body @ concluded >= 2:
                    total[answer] += weight(way, operator, body @ concluded, body.sum(), concluded)
    return total


def priors(stack, weights, start):
    """weights: [4R + 1] -> [E]."""
    degrees = stack[:-1].sum(1)
    features = np.vstack([degrees > 0, np.log(np.maximum(degrees, 1)), stack[-1, start]])
    return np.exp(weights @ features)


def rule_counts(pairs, confirmed, facts):
    """AMIE's counts, from matrices [heads, tails]: pairs, support, judged pairs and facts."""
    axis = int(facts.any(1).sum() >= facts.any(0).sum())
    judged = pairs & facts.any(axis, keepdims=True)
    return pairs.sum(), confirmed.sum(), judged.sum(), facts.sum()


def random_attention(rng, relations, hops, is_drum):
    queries = 2 * relations
    logits = rng.normal(size=(queries, 1 + is_drum, hops, queries + 1))
    memories = rng.normal(size=(queries, hops + 1, hops + 1))
    if is_drum:
        return Attention(softmax(logits, -1), np.tile(np.eye(hops + 1), (queries, 1, 1)))
    logits[..., -1] = -np.inf
    return Attention(
        softmax(logits, -1), softmax(np.where(np.tri(hops + 1), memories, -np.inf), -1)
    )


def control(weights, config, words, domain, relations):
    """One query's attention. `domain` lists the relations that it may use."""
    query = weights["embedding"][[word for word in words if word >= 0]].mean(0)
    slots = [*domain, *(np.array(domain) + relations), *[2 * relations] * config.is_drum]
    inputs = [query] * config.hops
    if config.is_drum:
        forward = [_lstm(weights, inputs, config, part) for part in range(config.rank)]
        backward = [_lstm(weights, inputs, config, config.rank + p) for p in range(config.rank)]
        states = np.concatenate([forward, np.flip(backward, 1)], -1)
        memories = np.eye(config.hops + 1)
    else:
        outputs = _lstm(weights, [*inputs, weights["embedding"][-1]], config, ...)
        states, memories = outputs[None, :-1], np.zeros((len(outputs), len(outputs)))
        for step, output in enumerate(outputs):
            memories[step, : step + 1] = softmax(outputs[: step + 1] @ output)
    operators = np.zeros((*states.shape[:2], 2 * relations + 1))
    operators[..., slots] = softmax(states @ weights["kernel"] + weights["bias"], -1)
    return operators, memories


def _lstm(weights, inputs, config, copy):
    for layer in range(config.num_layer):
        kernel, recurrent, bias = (
            weights[f"lstm_{layer}_{name}"][copy] for name in ("input", "recurrent", "bias")
        )
        cell, outputs = 0, [np.zeros(config.rnn_state_size)]
        for value in inputs:
            enter, new, forget, out = np.split(
                value @ kernel + outputs[-1] @ recurrent + bias[0], 4
            )
            cell = cell * expit(forget + 1) + expit(enter) * np.tanh(new)
            outputs.append(np.tanh(cell) * expit(out))
        inputs = outputs[1:]
    return np.array(inputs)
