"""Serve a trained model over gRPC and, with --http_port, as JSON over HTTP.

A summarizer answers Summarize and NextTokens, and a `neural-lp` run answers Ask. The decoding flags
are the requests' defaults. --beam_size, --max_enc_steps and --max_dec_steps are also their limits.
Ctrl-C or SIGTERM lets the requests that are under way finish."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.critic.config import CriticAddress
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.rpc.config import ListenConfig, http_port_setting
from tfrl.rules.config import AnswerConfig, AnswerSources
from tfrl.serving.config import ServingConfig
from tfrl.settings import Settings
from tfrl.summarizer.config import DecodingConfig, by_chunks_setting, prompt_setting
from tfrl.summarizer.jobs import ModelChoice
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

if TYPE_CHECKING:
    from tfrl.serving.service import Calls

EXAMPLE = """tfrl serve --model=runs/mine --http_port=8080
curl localhost:8080/v1/summarize --json '{"articles": ["The text to summarize."]}'"""
COMMON_FLAGS = """
    model host port http_port tls_cert tls_key token_file insecure beam_size max_enc_steps
    max_dec_steps by_chunks batch_size max_requests max_articles critic_address gpu_num json
"""
DEFAULTS = {"port": 50050, "critic_wait_seconds": 5.0}  # The critic's server has the next port.
FROM_RUN = tuple(DecodingConfig().flat())


class _SummarizerOptions(Settings):
    prompt: str = prompt_setting()
    decoding: DecodingConfig = DecodingConfig()
    by_chunks: bool = by_chunks_setting()
    critic: CriticAddress = CriticAddress()
    gpu_num: int = gpu_setting()


class Options(Settings):
    choice: ModelChoice = ModelChoice()
    listening: ListenConfig = ListenConfig()
    http_port: int = http_port_setting("the same calls as JSON, and Prometheus metrics")
    load: ServingConfig = ServingConfig()
    summarizer: _SummarizerOptions = _SummarizerOptions()
    rule_sources: AnswerSources = AnswerSources()


@memory_advice("Lower --batch_size, --beam_size, --max_enc_steps or --max_dec_steps.")
def run(options: Options, given: Given) -> dict[str, Any]:
    path = options.choice.path
    has_rules = path.suffix == ".npz" or (path / "model.npz").exists()
    others = options.summarizer if has_rules else options.rule_sources
    if idle := given.values.keys() & others.flat().keys() - options.listening.flat().keys():
        kind = "a rule model" if has_rules else "a summarizer"
        raise InputError(f"--{min(idle)} means nothing to {kind}. Leave it out.")
    with stop_requests() as stop:
        if not has_rules:
            start_tensorflow(options.summarizer.gpu_num)
        from tfrl.serving.service import Service

        service = Service(options.listening, options.http_port, options.load)
        load = _rule_calls if has_rules else _summarizer_calls
        answered = service.serve(lambda: load(options, given, stop), stop)
    print(f"Stopped after answering {answered:,} requests.")
    return {"requests": answered}


def _rule_calls(options: Options, given: Given, stop: threading.Event) -> "Calls":
    from tfrl.rules.loading import load_answerer
    from tfrl.serving.answers import RuleCalls

    answerer = load_answerer(options.choice.path, options.rule_sources, AnswerConfig())
    return RuleCalls(answerer, options.load)


def _summarizer_calls(options: Options, given: Given, stop: threading.Event) -> "Calls":
    from tfrl.interop import huggingface
    from tfrl.serving.summaries import SummarizerCalls
    from tfrl.summarizer.loading import load_model
    from tfrl.summarizer.run import SummarizerRun

    name, own = options.choice.name, options.summarizer
    run_dir = None if huggingface.is_model(name) else SummarizerRun(Path(name))
    if own.critic.critic_address and not run_dir:
        raise InputError(f"{name} is no run, so it has no critic. Leave out --critic_address.")
    flags = {key: value for key, value in given.values.items() if key in (*FROM_RUN, "prompt")}
    model = load_model(name, flags, options.choice.prefers_best)
    return SummarizerCalls(model, run_dir, own.critic, options.load, own.by_chunks, stop)
