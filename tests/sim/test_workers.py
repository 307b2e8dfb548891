import os
import time

from dejavla.sim.workers import Workers


def test_results_keep_their_order_and_jobs_wait_for_the_reader():
    handed_out = []

    def jobs():
        for number in range(20):
            handed_out.append(number)
            yield number

    def first_is_slowest(number):
        time.sleep(0.1 if number == 0 else 0)
        return number, os.environ["OMP_NUM_THREADS"]

    with Workers(at_most=2) as workers:
        results = workers.map(first_is_slowest, jobs(), ahead=3)
        assert next(results) == (0, "1")
        assert len(handed_out) <= 6
        assert [number for number, _ in results] == list(range(1, 20))
