"""The forecasts of a reused step's features, each as a weighted sum of the features of earlier steps.

A forecast sees only the timesteps and the cosine similarities of one image's latents, which are a few
numbers. Both are in the order of the steps, with the reused step last. It returns a weight for each computed
step but the latest, by which that step's difference from the latest is added to the latest.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[np.float64]

_DAMPING = 0.85
"""The share of their trend that the features are expected to follow, while the latent goes straight on."""
_TIME_WEIGHT = 3.0
_RIDGE = 0.2
_SHORTEST_MOVE = 1e-6
"""A squared distance between unit vectors below which fp32 similarities hold only rounding errors."""


class Forecast(NamedTuple):
    points: int
    """The most computed steps that it reads."""
    weights: Callable[[_Array, _Array], _Array]


def _linear(timesteps: _Array, similarity: _Array) -> _Array:
    """Extrapolates to first order, unless the latent has left its course, as under an ancestral sampler."""
    before, latest, now = timesteps
    return np.array([(now - latest) / (before - latest) if _moves(similarity)[0, 1] < 0 else 0.0])


def _fitted(timesteps: _Array, similarity: _Array) -> _Array:
    """Finds by ridge regression the weights that would give the new latent from the earlier latents.

    Under strong guidance a sampler overshoots and comes back, and the features do so with the latent. A trend
    in time alone would enlarge those swings. So the trend is only the prior, and it counts the less, the more
    the latent has turned.
    """
    moves = _moves(similarity)
    among_earlier, with_new, length = moves[:-1, :-1], moves[:-1, -1], moves[-1, -1]
    if length < _SHORTEST_MOVE:
        return np.zeros_like(with_new)
    straightness = -with_new[-1] / np.sqrt(length * max(among_earlier[-1, -1], _SHORTEST_MOVE))
    advance = _DAMPING * np.clip(straightness, 0, 1)
    times = (timesteps[:-2] - timesteps[-2]) / (timesteps[-1] - timesteps[-2])
    prior = np.zeros_like(times)
    prior[-1] = advance / times[-1]
    ridge = _RIDGE * (np.eye(len(times)) + 1)  # the latest step's own weight is regularised too
    return np.linalg.solve(
        among_earlier / length + _TIME_WEIGHT**2 * np.outer(times, times) + ridge,
        with_new / length + _TIME_WEIGHT**2 * advance * times + ridge @ prior,
    ).astype(np.float64)


def _moves(similarity: _Array) -> _Array:
    """Returns the inner products of the other latents' differences from the latest computed one."""
    with_latest: _Array = similarity[-2]
    products: _Array = similarity - with_latest - with_latest[:, None] + 1
    others = [*range(len(products) - 2), -1]
    return products[np.ix_(others, others)]


FORECASTS: Mapping[str, Forecast] = {"linear": Forecast(2, _linear), "fitted": Forecast(4, _fitted)}
