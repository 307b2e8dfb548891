"""The order of samples."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from small import arm_recording, corpus_of

from dejavla.training.samples import rows_of_update


@given(st.integers(1, 50), st.integers(0, 9))
def test_each_epoch_visits_every_drawable_row_once_in_a_new_order(size, seed):
    corpus = corpus_of([arm_recording(0, 12), arm_recording(1, 11)], skipped=[0, 3])
    rows = np.concatenate([rows_of_update(corpus, update, size, seed) for update in range(60 // size + 1)])
    epochs = rows[:60].reshape(3, 20)
    assert_array_equal(np.sort(epochs), [[*range(12), *range(15, 23)]] * 3)
    assert len(np.unique(epochs, axis=0)) == 3


def test_the_order_depends_on_the_seed_and_the_update_alone():
    corpus = corpus_of([arm_recording(0, 30)])
    first = rows_of_update(corpus, 7, 8, seed=1)
    others = [rows_of_update(corpus, update, 8, seed=2) for update in range(20)]
    assert_array_equal(rows_of_update(corpus, 7, 8, seed=1), first)
    assert not np.array_equal(others[7], first)
