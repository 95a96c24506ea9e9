"""The service's `Summarize` and `NextTokens`, which a summarizer answers.

Every program is compiled here before the first call, for the longest lengths and the widest beam
that the server allows. A request's own options are then arguments of those programs.
"""

import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.critic.config import CriticAddress
from tfrl.critic.local_server import NoCritic, ReadOnlyCritic
from tfrl.critic.types import Episodes, Estimates
from tfrl.errors import Error, InputError, Interrupted
from tfrl.nn.dropout import Seeds
from tfrl.protos.serving.v1 import serving_pb2 as pb
from tfrl.rpc.methods import Code, Refusal
from tfrl.serving.batching import Batcher
from tfrl.serving.config import ServingConfig, check_range, naming_fields, with_request
from tfrl.settings import Settings
from tfrl.summarizer import critic_features, decoding, inference
from tfrl.summarizer.chunks import chunks_of
from tfrl.summarizer.config import DecodingConfig, OutputConfig
from tfrl.summarizer.data import DataLoader
from tfrl.summarizer.decoding import BeamResult, Rollout, SearchRules
from tfrl.summarizer.encoding import encoding_ahead
from tfrl.summarizer.guided_decoding import NextToken, TokenQuery
from tfrl.summarizer.inference import SummaryResult
from tfrl.summarizer.loading import LoadedModel
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.batching import BatchIndices
from tfrl.text.examples import Example, clean_text
from tfrl.text.tokenizer import Batch
from tfrl.training.compiling import compiled
from tfrl.training.metrics import progress_bar

_log = logging.getLogger(__name__)

_TOP_K = 10
_WARM_UP = "word"


class _Options(Settings):
    """All that a request's options decide about the summary of one text."""

    decoding: DecodingConfig = DecodingConfig()
    outputs: OutputConfig = OutputConfig()


class SummarizerCalls:
    """Answers as `tfrl summarize` and `tfrl critic-query` do.

    Args:
        model: Its decoding settings are the requests' defaults, and the limits of their shapes.
        run: The model's run, unless it is a pretrained model as it was published.
        critic: How to reach the run's critic.
        config: The limits on requests.
        by_chunks: Whether long articles are summarized by chunks, unless a request says otherwise.
        stop: An event that ends the compiling early.
    """

    def __init__(
        self,
        model: LoadedModel,
        run: SummarizerRun | None,
        critic: CriticAddress,
        config: ServingConfig,
        by_chunks: bool,
        stop: threading.Event,
    ) -> None:
        self._model, self._config, self._by_chunks = model, config, by_chunks
        self._searches = _Searches(model, config.batch_size)
        self._tokens = _NextTokens(model, run, critic, config.max_top_k)
        self.batcher = Batcher(self._searches.summarize, config.batch_size)
        self._token_queue = Batcher(self._tokens.answer, 1)
        self.methods: dict[str, Any] = {
            "Summarize": self._summarize,
            "NextTokens": self._next_tokens,
        }
        steps = [self._tokens.warm_up, *self._searches.warm_ups()]
        try:
            with progress_bar("Compiling", len(steps), "program") as bar:
                for step in steps:
                    if stop.is_set():
                        raise Interrupted("Stopped before the server was ready.")
                    step()
                    bar.update()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._tokens.close()

    def _summarize(
        self, request: pb.SummarizeRequest, abandoned: threading.Event
    ) -> pb.SummarizeResponse:
        limits = self._model.decoding
        options = with_request(_Options(limits), request)
        for name in ("beam_size", "max_enc_steps", "max_dec_steps"):
            check_range(options.flat(), name, limits.flat()[name], name)
        check_range(options.flat(), "num_outputs", limits.beam_size, "beam_size")
        if not request.articles:
            raise InputError('The request has no articles. Send {"articles": ["TEXT", ...]}.')
        self._check_count(len(request.articles), "articles")
        articles = list(map(clean_text, request.articles))
        if request.by_chunks if request.HasField("by_chunks") else self._by_chunks:
            if options.outputs.num_outputs > 1:
                raise InputError(
                    "by_chunks gives one summary of an article. Leave out num_outputs."
                )
            longest = options.decoding.lengths.max_enc_steps
            chunks = chunks_of(articles, self._model.tokenizer, longest)
            self._check_count(sum(map(len, chunks)), "chunks")
            parts = self.batcher(options, list(itertools.chain(*chunks)), abandoned)
            results = inference.joined_by_article(parts, chunks)
        else:
            results = self.batcher(options, articles, abandoned)
        several = [x.outputs for x in results] if options.outputs.num_outputs > 1 else []
        return pb.SummarizeResponse(
            summaries=[result.summary for result in results],
            scores=[result.score for result in results],
            article_truncated=[result.is_article_truncated for result in results],
            summary_truncated=[result.is_summary_truncated for result in results],
            outputs=[
                pb.Outputs(summaries=[x.summary for x in each], scores=[x.score for x in each])
                for each in several
            ],
        )

    def _check_count(self, count: int, unit: str) -> None:
        if count > self._config.max_articles:
            raise Refusal(
                Code.RESOURCE_EXHAUSTED,
                f"The request has {count:,} {unit}, and the server's --max_articles is"
                f" {self._config.max_articles:,}. Divide it.",
            )

    def _next_tokens(
        self, request: pb.NextTokensRequest, abandoned: threading.Event
    ) -> pb.NextTokensResponse:
        most = self._config.max_top_k
        top_k = request.top_k if request.HasField("top_k") else min(_TOP_K, most)
        check_range({"top_k": top_k}, "top_k", most, "max_top_k")
        query = self._tokens.query(request.article, request.prefix, request.reference)
        [tokens] = self._token_queue(top_k, [query], abandoned)
        return pb.NextTokensResponse(tokens=[pb.NextToken(**x._asdict()) for x in tokens])


class _Searches:
    """Beam search for batches of a few shapes, and sampling for one article at a time."""

    def __init__(self, model: LoadedModel, batch_size: int) -> None:
        network, limits = model.network, model.decoding
        self._model = model
        self._row_counts = [*(4**n for n in range(4) if 4**n < batch_size), batch_size]
        self._widths = inference.padded_widths(network, limits.lengths.max_enc_steps)

        def search(batch: Batch, rules: SearchRules) -> BeamResult:
            return decoding.n_best(network, network.encode(batch), limits, limits.beam_size, rules)

        def sample(batch: Batch, seeds: Seeds, rules: SearchRules) -> BeamResult:
            outputs = OutputConfig(num_outputs=limits.beam_size)
            memory = network.encode(batch)
            return decoding.sample_outputs(network, memory, limits, outputs, seeds, rules)

        self._search = encoding_ahead(network, compiled(search))
        self._sample = encoding_ahead(network, compiled(sample))

    def warm_ups(self) -> list[Callable[[], object]]:
        """Returns calls that between them compile every program."""
        brief = _Options(self._model.decoding).overridden({"max_dec_steps": 1})

        def warm_up(options: _Options, rows: int, width: int) -> Callable[[], object]:
            options = options.overridden({"max_enc_steps": width})
            return lambda: self.summarize(options, [f"{_WARM_UP} " * width] * rows)

        shapes = itertools.product(self._row_counts, self._widths)
        sampling = warm_up(brief.overridden({"temperature": 1.0}), 1, 1)
        return [*(warm_up(brief, *shape) for shape in shapes), sampling]

    def summarize(self, options: _Options, articles: list[str]) -> list[SummaryResult]:
        if options.outputs.samples and len(articles) > 1:  # Draws must not depend on a batch.
            return [self.summarize(options, [article])[0] for article in articles]
        tokenizer, lengths = self._model.tokenizer, options.decoding.lengths
        corpus = tokenizer.tokenize([Example("", article) for article in articles])
        width = int(corpus.article_lengths.clip(1, lengths.max_enc_steps).max())
        rows = BatchIndices(np.arange(len(articles)), width)
        batch = DataLoader(tokenizer, corpus, lengths).batch(rows)
        return inference.decode_batch(lambda x: self._run(options, x), batch).results

    def _run(self, options: _Options, batch: Batch) -> BeamResult:
        rules = SearchRules.of(options.decoding, options.outputs).as_arguments()
        if options.outputs.samples:
            seeds = inference.seeds_of_batch(batch, options.outputs.seed)
            program, shapes = lambda x: self._sample(x, seeds, rules), ([1], self._widths[-1:])
        else:
            program, shapes = lambda x: self._search(x, rules), (self._row_counts, self._widths)
        words, scores = inference.with_fixed_shapes(program, *shapes)(batch)
        count, steps = options.outputs.num_outputs, options.decoding.lengths.max_dec_steps
        return BeamResult(words[:, :count, :steps], scores[:, :count])


class _NextTokens:
    """One program that proposes next tokens, and the critic that values them, if there is one."""

    def __init__(
        self, model: LoadedModel, run: SummarizerRun | None, server: CriticAddress, max_top_k: int
    ) -> None:
        network = model.network
        self._tokenizer = model.tokenizer
        self._lengths = run.config.decoding.lengths if run else model.decoding.lengths
        self._candidates = run.config.objective.actor.candidates if run else 1
        self._critic: ReadOnlyCritic | None = None
        self._is_critic_given = bool(server.critic_address)
        if run and (server.critic_address or run.config.objective.actor.ac_training):
            self._schema = critic_features.schema(network, run.config)
            self._critic = ReadOnlyCritic(run.path, self._schema, server)

        def propose(batch: Batch, prefix: tf.Tensor) -> Rollout:
            count, noise = max(max_top_k, self._candidates), tf.zeros_like(prefix, tf.float32)
            return decoding.roll_out(network, network.encode(batch), count, noise, prefix)

        self._propose = encoding_ahead(network, compiled(propose))

    def warm_up(self) -> None:
        """Compiles, and reaches the critic. One that was asked for by its address must answer."""
        for reference in ("", _WARM_UP):
            query = TokenQuery(self._tokenizer, self._lengths, _WARM_UP, "", reference)
            try:
                self._listed(query, 1, self._critic.estimate if self._critic else None)
            except NoCritic as error:
                if self._is_critic_given:
                    raise
                _log.warning("NextTokens gives no Q-values. %s", error)
                self.close()

    def query(self, article: str, prefix: str, reference: str) -> TokenQuery:
        try:
            return TokenQuery(self._tokenizer, self._lengths, article, prefix, reference)
        except InputError as error:
            raise naming_fields(error) from None

    def answer(self, top_k: int, queries: list[TokenQuery]) -> list[list[NextToken]]:
        return [self._listed(x, top_k, self._estimate if self._critic else None) for x in queries]

    def close(self) -> None:
        if self._critic:
            self._critic.close()
        self._critic = None

    def _listed(
        self, query: TokenQuery, top_k: int, estimate: Callable[[Episodes], Estimates] | None
    ) -> list[NextToken]:
        batch = inference.padded(query.batch.tensors, 1, self._lengths.max_enc_steps)
        rollout: Rollout = self._propose(batch, query.prefix)
        count = max(top_k, self._candidates)
        rollout = rollout._replace(
            candidates=rollout.candidates[..., :count], probs=rollout.probs[..., :count]
        )
        q = estimate(query.state(self._schema, rollout)).q[0, 0] if estimate else None
        return query.likeliest(rollout, q)[:top_k]

    def _estimate(self, state: Episodes) -> Estimates:
        assert self._critic
        try:
            return self._critic.estimate(state)
        except Error as error:  # It is no fault of the request's.
            _log.error("%s", error)
            cause = "The critic does not answer. The server's log says why."
            raise Refusal(Code.UNAVAILABLE, cause) from None
