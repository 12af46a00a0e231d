"""A fitted projection, and the Gaussian classification rule on its scores."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lda_stage.fisher.metrics import compute_inverse_probabilities

_TILE_VALUE_COUNT = 1 << 17  # This many values fit in the CPU cache.
SMALL_LOGIT_COUNT = 32  # Up to this class count, logits are stored in column-major order.


@dataclass(frozen=True)
class Discriminant:
    center: np.ndarray  # (n_features,)
    projection: np.ndarray  # (n_features, n_components)
    centroids: np.ndarray  # (n_classes, n_components) the scores of the class means
    priors: np.ndarray  # (n_classes,)
    within_sd: np.ndarray  # (n_components,) the within-class standard deviation that the classifier assumes
    float32_projection: np.ndarray | None = None  # set if float32 rows may be multiplied in float32
    n_extra_components: int = 0  # the number of trailing components that the classifier ignores

    @property
    def n_components(self) -> int:
        return self.projection.shape[1]

    @property
    def n_discriminants(self) -> int:
        return self.n_components - self.n_extra_components

    @cached_property
    def _center_scores(self) -> np.ndarray | None:
        """The (n_components, 1) product of `center` and `projection`, to subtract from uncentered scores.

        It is None if that subtraction could cause an error above 1e-13 standard deviations.
        """
        is_accurate = (np.abs(self.center) @ np.abs(self.projection) <= 256 * self.within_sd).all()
        return (self.center @ self.projection)[:, None] if is_accurate else None

    def transform(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the (n_rows, n_components) scores of `x` (n_rows, n_features), column-major for the Parquet writer."""
        scores = np.empty((self.n_components, len(x))) if out is None else out.T
        if self.float32_projection is not None and self._center_scores is not None and x.dtype == np.float32:
            return np.subtract(np.dot(x, self.float32_projection).T, self._center_scores, out=scores).T
        tile_row_count = max(128, _TILE_VALUE_COUNT // max(len(self.center), 1))
        for start in range(0, len(x), tile_row_count):
            rows = x[start : start + tile_row_count]
            tile_scores = scores[:, start : start + tile_row_count]
            if self._center_scores is None:
                np.matmul(self.projection.T, (rows - self.center).T, out=tile_scores)
            else:
                np.matmul(self.projection.T, rows.astype(np.float64, copy=False).T, out=tile_scores)
                tile_scores -= self._center_scores
        return scores.T

    @cached_property
    def _mean_centroid(self) -> np.ndarray:
        """The (n_components,) mean of `centroids`, weighted by `priors`."""
        return self.priors @ self.centroids

    def whiten_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return `scores` (n_rows, n_components) centered on the mean centroid, with unit within-class variance.

        Centering prevents cancellation between the squares of scores that are far from zero. Extra components are zero.
        """
        whitened = (scores - self._mean_centroid) / self.within_sd
        whitened[..., self.n_discriminants :] = 0
        return whitened

    @cached_property
    def logit_coefficients(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The origin (n_components,), slopes (n_classes, n_components) and intercepts (n_classes,) of the logits.

        The logits are `(scores - origin) @ slopes.T + intercepts`.
        """
        whitened_centroids = self.whiten_scores(self.centroids)
        with np.errstate(divide="ignore"):
            intercepts = np.log(self.priors) - 0.5 * (whitened_centroids**2).sum(axis=1)
        return self._mean_centroid, whitened_centroids / self.within_sd, intercepts

    def compute_logits(self, scores: np.ndarray) -> np.ndarray:
        """Return the (n_rows, n_classes) log posteriors of `scores` (n_rows, n_components), up to a row constant."""
        origin, slopes, intercepts = self.logit_coefficients
        centered_scores = scores - origin
        # NumPy reduces slowly along a short contiguous axis, so the logits of few classes are column-major.
        logits = (slopes @ centered_scores.T).T if len(slopes) <= SMALL_LOGIT_COUNT else centered_scores @ slopes.T
        logits += intercepts
        return logits

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return the (n_rows, n_classes) posterior probabilities of `scores` (n_rows, n_components)."""
        odds = _compute_relative_odds(self.compute_logits(scores))
        odds /= odds.sum(axis=1, keepdims=True)
        return odds

    def compute_log_odds(self, scores: np.ndarray, positive_index: int) -> np.ndarray:
        """Return the (n_rows,) log posterior odds of `positive_index`, one of two classes."""
        logits = self.compute_logits(scores)
        return logits[:, positive_index] - logits[:, 1 - positive_index]

    def classify(
        self,
        scores: np.ndarray,
        probabilities: np.ndarray | None = None,
        actual_codes: np.ndarray | None = None,
        inverse_probabilities: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the (n_rows,) most probable class codes of `scores` (n_rows, n_components).

        The other arrays are (n_rows,). The posterior probability of each predicted class is written to
        `probabilities`, and the reciprocal of that of `actual_codes` to `inverse_probabilities`, if those are given.
        """
        codes = np.empty(len(scores), np.int32)
        tile_row_count = max(64, _TILE_VALUE_COUNT // len(self.priors))
        for start in range(0, len(scores), tile_row_count):
            rows = slice(start, start + tile_row_count)
            logits = self.compute_logits(scores[rows])
            codes[rows] = argmax_logits(logits)
            if actual_codes is not None and inverse_probabilities is not None:
                inverse_probabilities[rows] = compute_inverse_probabilities(logits, actual_codes[rows])
            if probabilities is not None:
                probabilities[rows] = 1 / _compute_relative_odds(logits).sum(axis=1)
        return codes

    def increases_toward(self, class_index: int) -> bool:
        """Return whether the first component is higher for `class_index` than for the other of two classes."""
        return bool(self.centroids[class_index, 0] > self.centroids[1 - class_index, 0])

    def reflect_first_component(self) -> Discriminant:
        signs = np.where(np.arange(self.n_components) == 0, -1.0, 1.0)
        return replace(self, projection=self.projection * signs, centroids=self.centroids * signs)

    def truncate_components(self, n_components: int) -> Discriminant:
        """Return the discriminant restricted to its first `n_components` components."""
        leading_slice = slice(n_components)
        return Discriminant(
            self.center,
            self.projection[:, leading_slice],
            self.centroids[:, leading_slice],
            self.priors,
            self.within_sd[leading_slice],
            n_extra_components=max(min(n_components, self.n_components) - self.n_discriminants, 0),
        )


def _compute_relative_odds(logits: np.ndarray) -> np.ndarray:
    """Overwrite `logits` (n_rows, n_classes) with the odds relative to each row's most probable class."""
    logits -= logits.max(axis=1, keepdims=True)
    return np.exp(logits, out=logits)


def argmax_logits(logits: np.ndarray) -> np.ndarray:
    """Return the (n_rows,) index of the first maximum in each row of `logits` (n_rows, n_classes)."""
    if logits.flags.c_contiguous:
        return logits.argmax(axis=1)
    # On a column-major array, argmax would transpose and loop over the rows. These operations are vectorized.
    n_classes = logits.shape[1]
    is_best = ~(logits.max(axis=1) > logits.T)
    return n_classes - (is_best * np.arange(n_classes, 0, -1, dtype=np.uint8)[:, None]).max(axis=0)
