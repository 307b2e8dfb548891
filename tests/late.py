"""A worker on a simulated clock, so that a delay is exact however busy the machine is."""

from concurrent.futures import Executor, Future

from dejavla.control import RealtimeController


class Late(Executor):
    """Does each job at once, but owns up to a chunk only `delay(chunk)` ticks after it was asked for."""

    def __init__(self, delay):
        self.ticks, self.asked, self._delay = 0, [], delay

    def submit(self, job, /, *arguments):
        answer, due = Future(), self.ticks
        try:
            answer.set_result(job(*arguments))
        except Exception as error:
            answer.set_exception(error)
        if job.__name__ == "forecast":
            self.asked.append(arguments)
            due += self._delay(None if answer.exception() else answer.result())
        answer.done = lambda: self.ticks >= due
        return answer


class Delayed(RealtimeController):
    """A fresh controller, made realtime. `delay` is in ticks, or a function of the chunk."""

    def __init__(self, controller, delay):
        self.late = Late(delay if callable(delay) else lambda _: delay)
        super().__init__(controller.profile, controller._predictor, self.late)

    def step(self, observation):
        action = super().step(observation)
        self.late.ticks += 1
        return action
