"""Queries that wait together share a pass of the model. None waits for company."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from dejavla.policy import Policy
from dejavla.policy.sampling import Query, Sampled


class _Waiting(NamedTuple):
    policy: Policy
    query: Query
    answer: Future[Sampled]


class Batcher:
    """The `Policy.pool` of one model. Any thread may call it, and one thread runs the model."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._waiting: list[_Waiting] = []
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "dejavla-model")

    def __call__(self, policy: Policy, query: Query) -> Sampled:
        waiting = _Waiting(policy, query, Future())
        with self._lock:
            self._worker.submit(self._answer_oldest)
            self._waiting.append(waiting)
        return waiting.answer.result()

    def close(self) -> None:
        self._worker.shutdown()

    def _answer_oldest(self) -> None:
        with self._lock:
            batch, self._waiting = self._split(self._waiting)
        if batch:
            _answer(batch)

    def _split(self, waiting: list[_Waiting]) -> tuple[list[_Waiting], list[_Waiting]]:
        """The oldest and those that can join it, and the rest."""
        batch, rest = waiting[:1], list[_Waiting]()
        for each in waiting[1:]:
            joins = each.query.form == batch[0].query.form
            (batch if joins and len(batch) < self._largest else rest).append(each)
        return batch, rest


def _answer(batch: list[_Waiting]) -> None:
    try:
        answers = batch[0].policy.sample_together([each.query for each in batch])
    except Exception as error:
        if len(batch) == 1:
            batch[0].answer.set_exception(error)
            return
    else:
        for each, answer in zip(batch, answers, strict=True):
            each.answer.set_result(answer)
        return
    # One client's fault, or a batch too large for the GPU, must not fail the others.
    _answer(batch[: len(batch) // 2])
    _answer(batch[len(batch) // 2 :])
