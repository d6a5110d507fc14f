"""A model runner that compiles nothing, for tests of what lies around the model.

As a program, it is `jaxbatch` with that runner, and with steps that last long enough to interrupt.
"""

import time
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from jaxbatch.engine import startup
from jaxbatch.entrypoints import cli
from jaxbatch.records import ModelRunnerOutput, SchedulerOutput
from jaxbatch.runner.buckets import bucket_for
from jaxbatch.runner.model_runner import ModelRunner


class FakePending(SimpleNamespace):
    link_delay = 0

    def read(self):
        return self.results

    wait = read


class FakeRunner:
    """Its logits are a hash of the position and the token there. It knows temperature 0, seeds,
    masks and logprobs, and no other sampling option."""

    depth, step_seconds = ModelRunner.depth, 0

    def __init__(self, setup, config):
        self.capacity, self.micro_batches = setup.capacity, setup.capacity.num_stages
        self._vocab_size = setup.source.config.vocab_size
        nothing = (SchedulerOutput(),) * self.capacity.num_replicas
        self._pipeline = deque([nothing] * self.micro_batches, self.micro_batches)
        self._cells, self._last_tokens = {}, {}
        self._counters = dict.fromkeys(("scheduled_tokens", "padded_tokens", "compilations"), 0)

    def execute(self, step):
        time.sleep(self.step_seconds)
        self._pipeline.appendleft(step)
        sizes = [output.num_tokens for own in self._pipeline for output in own]
        bucket = max(sizes) and bucket_for(max(sizes), self.capacity.buckets)
        self._counters["scheduled_tokens"] += (count := sum(sizes[: len(step)]))
        self._counters["padded_tokens"] += bucket * len(step) - count
        results = [self._run(*pair) for pair in enumerate(self._pipeline[-1])]
        stages = list(self._pipeline)
        return FakePending(time=time.perf_counter(), stages=stages, bucket=bucket, results=results)

    def ready(self):
        return True

    def warmup(self):
        return iter(())

    def stats(self):
        return self._counters

    def close(self):
        pass

    def _run(self, replica, output):
        self._cells |= {(replica, r, column): value for r, column, value in output.updates.tolist()}
        work = [
            (row, length - 1, self._last_tokens[replica, ~token] if token < 0 else token, None)
            for row, length, token in zip(*(x.tolist() for x in output.decodes))
        ]
        scored = []
        for chunk in output.chunks:
            tokens = [*chunk.tokens, chunk.following]
            for position in chunk.scored:
                token, following = tokens[position - chunk.start :][:2]
                scored.append(self._row(position, token, following, output.num_prompt_logprobs))
            if chunk.samples:
                last = chunk.start + len(chunk.tokens) - 1
                work.append((chunk.row, last, chunk.tokens[-1], chunk.allowed))
        tokens, logprobs = [self._sample(replica, *own) for own in work], None
        if output.num_logprobs >= 0:
            pairs = zip(work, tokens)
            logprobs = np.array([self._row(*w[1:3], t, output.num_logprobs) for w, t in pairs])
        return ModelRunnerOutput(np.array(tokens, np.int32), logprobs, np.array(scored))

    def _logprobs(self, position, token):
        logits = 3 * np.random.default_rng([position, token]).standard_normal(self._vocab_size)
        return np.float32(logits - np.log(np.exp(logits).sum()))

    def _sample(self, replica, row, position, token, allowed):
        logits = self._logprobs(position, token)
        if self._cells[replica, row, 5]:  # the temperature's bits
            noise = np.random.default_rng([position, self._cells[replica, row, 0] % 2**32])
            logits = logits + noise.gumbel(size=len(logits))
        if allowed is not None:
            logits = np.where(
                np.unpackbits(allowed, count=len(logits), bitorder="little"), logits, -np.inf
            )
        self._last_tokens[replica, row] = sampled = int(logits.argmax())
        return sampled

    def _row(self, position, token, following, num_top):
        logprobs = self._logprobs(position, token)
        top, bits = np.argsort(-logprobs)[:num_top], logprobs.view(np.int32)
        rank = 1 + (logprobs > logprobs[following]).sum()
        return np.int32([bits[following], rank, *np.column_stack([top, bits[top]]).ravel()])


@contextmanager
def fake_runners():
    """For the engines that are made meanwhile."""
    with patch.object(startup, "ModelRunner", FakeRunner):
        yield


def main():
    FakeRunner.step_seconds = 0.002
    with fake_runners():
        cli.main()


if __name__ == "__main__":
    main()
