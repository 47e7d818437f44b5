import numpy as np
import pytest

from asynctriton.errors import InternalError
from asynctriton.text.llm.sampling import Sampler

CHANCES = np.array([0.4, 0.3, 0.2, 0.1])
PLACES = [700, 3, 4, 999]  # Two share a group, and one is in the last, short group.


def sampler(temperature=1.0, top_k=0, top_p=1.0):
    return Sampler(temperature, top_k, top_p, 1.0, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-40}, [1, 0, 0, 0]),
        ({"top_k": 2}, [4, 3, 0, 0]),
        ({"top_k": 10**9}, CHANCES),
        ({"top_p": 0.75}, [4, 3, 2, 0]),
        ({"top_p": 0.0}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4, 3, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_chances_that_the_options_give(options, weights):
    logits = np.full(1000, -50, np.float32)
    logits[PLACES] = np.log(CHANCES)
    pick = sampler(**options).pick
    counts = np.bincount([pick(logits.copy(), []) for _ in range(3000)], minlength=1000)[PLACES]
    assert counts.sum() == 3000
    assert list(counts > 0) == [weight > 0 for weight in weights]
    np.testing.assert_allclose(counts / 3000, np.divide(weights, np.sum(weights)), atol=0.03)


def test_rounding_in_the_logits_does_not_change_a_seeded_draw():
    random = np.random.default_rng(1)
    logits = random.normal(size=50_000).astype(np.float32)
    rounded = logits + random.normal(scale=1e-4, size=50_000).astype(np.float32)
    first, second = sampler(), sampler()
    assert all(first.pick(logits.copy(), []) == second.pick(rounded.copy(), []) for _ in range(300))


def test_a_logit_that_is_not_a_number_is_an_error_and_not_a_token():
    with pytest.raises(InternalError, match="nan"):
        sampler().pick(np.array([1, np.nan], np.float32), [])
