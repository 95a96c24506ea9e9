"""Lists what programs may rely on. `python -m tests.compatibility.surface` adds it to the file."""

import dataclasses
import importlib
import inspect
import operator
import re
from pathlib import Path

import tfrl
from tfrl.bin.main import COMMANDS, module_of, parser_of
from tfrl.flags import recipes_of
from tfrl.protos.critic.v1 import critic_pb2
from tfrl.protos.impala.v1 import impala_pb2
from tfrl.protos.serving.v1 import serving_pb2
from tfrl.serving.service import METHODS
from tfrl.summarizer.reward_functions import Completion, Context, RewardFunction, TrainerState
from tfrl.text.examples import Example
from tfrl_server.serving import METRICS

FILE = Path(__file__).with_name("surface.txt")
# What the API's calls return.
RESULTS = (
    *(f"tfrl.critic.types.{name}" for name in ("Estimates", "BestActions", "Status")),
    *("tfrl.rules.proofs.Answer", "tfrl.rules.proofs.Proof", "tfrl.rules.proofs.RuleProof"),
    "tfrl.summarizer.inference.Output",
)
# The members that the manual shows, beside those that `_api` finds.
MEMBERS = (
    "__version__",
    "models.PointerGenerator.make_layer",
    *(f"models.WordTokenizer.{name}" for name in ("from_pairs", "load", "save", "vocab_size")),
)


def surface():
    return {*_api(), *_models(), *_members(), *_flags(), *_protocol(), *_http(), *_rewards()}


def _api():
    for name in tfrl.__all__:
        thing = getattr(tfrl, name)
        yield f"api {name}"
        if not inspect.isclass(thing):
            yield from _parameters(name, thing)
        elif issubclass(thing, Exception):
            yield f"api {name} is {thing.__base__.__name__}"
        else:
            yield from _parameters(name, thing)
            for member, value in vars(thing).items():
                if not member.startswith("_"):
                    yield f"api {name}.{member}"
                    if inspect.isfunction(value):
                        yield from _parameters(f"{name}.{member}", value)
    for kind in RESULTS:
        module, _, name = kind.rpartition(".")
        result = getattr(importlib.import_module(module), name)
        names = (
            [f.name for f in dataclasses.fields(result)]
            if dataclasses.is_dataclass(result)
            else result._fields
        )
        yield from (f"result {name}.{field}" for field in names)


def _models():
    for name in tfrl.models.__all__:
        thing = getattr(tfrl.models, name)
        yield from _parameters(
            f"models.{name}", thing.__init__ if inspect.isclass(thing) else thing
        )


def _members():
    for name in MEMBERS:
        member = operator.attrgetter(name)(tfrl)
        yield f"api {name}"
        if callable(member):
            yield from _parameters(name, member)


def _rewards():
    """The keywords with which a user's reward is called."""
    keywords = []
    function = RewardFunction("f", lambda **given: keywords.extend(given) or [0])
    function([Completion(Example("id", "article", "abstract"), "", [])], Context(TrainerState()))
    return (f"reward {name}" for name in keywords)


def _http():
    yield from (f"http {path} {request.__name__}" for _, path, request in METHODS)
    yield from (f"prometheus {name}" for name in METRICS)


def _parameters(name, function):
    """A new required one changes the count, and so breaks a line too."""
    parameters = list(inspect.signature(function).parameters.values())
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"api {name} requires {[p.name for p in named if p.default is p.empty]}"
    for place, p in enumerate(parameters):
        where = f"at {place}" if p.kind == p.POSITIONAL_OR_KEYWORD else p.kind.description
        yield f"api {name} takes {p.name} {where}"


def _flags():
    for name in COMMANDS:
        command = module_of(name)
        for flag in parser_of(name).declarations():
            yield f"flag {name} --{flag.name} {flag.kind.__name__}"
            for choices in re.findall(r"One of (\S+)\.$", flag.description):
                yield from (f"flag {name} --{flag.name}={x}" for x in choices.split("|"))
        if hasattr(command, "DEFAULT_RECIPE"):
            yield from (f"flag {name} --config={recipe}" for recipe in recipes_of(name))


def _protocol():
    for module in (critic_pb2, impala_pb2, serving_pb2):
        yield from _definitions(module.DESCRIPTOR)


def _definitions(file):
    for service in file.services_by_name.values():
        for method in service.methods:
            yield f"rpc {method.full_name} {method.input_type.name} {method.output_type.name}"
    outer = list(file.message_types_by_name.values())
    for message in outer + [inner for x in outer for inner in x.nested_types]:
        for field in message.fields:
            kind = field.message_type.name if field.message_type else f"type{field.type}"
            yield f"proto {field.full_name} = {field.number} {kind}{'[]' * field.is_repeated}"
        for enum in message.enum_types:
            yield from (f"proto {enum.full_name}.{x.name} = {x.number}" for x in enum.values)


if __name__ == "__main__":
    earlier = FILE.read_text().splitlines() if FILE.exists() else []
    FILE.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))
