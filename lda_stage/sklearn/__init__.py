"""The stage's fit and model as a scikit-learn estimator."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from operator import add
from typing import Any, Self

import numpy as np
import pyarrow as pa

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.validation import assert_all_finite, check_array, check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install lda-stage with its sklearn extra.", name=error.name) from None

from lda_stage.arrow.types import unify_label_types
from lda_stage.config.schema import FitConfig
from lda_stage.config.values import parse_value
from lda_stage.errors import DataError, format_names
from lda_stage.features.basis import Basis
from lda_stage.features.dataframes import get_dense_rows
from lda_stage.features.lazy import is_dask
from lda_stage.features.numeric import NumericFeature
from lda_stage.features.schema import FeatureSchema
from lda_stage.fisher.compact import compress_scatter
from lda_stage.fisher.extra_components import append_extra_components
from lda_stage.fisher.rank import OutlierDominatedError
from lda_stage.fisher.row_statistics import RowStatistics
from lda_stage.fisher.solver import Solution
from lda_stage.fitting import build_model, fit_statistics
from lda_stage.model import Model
from lda_stage.sklearn.basis import estimate_training_basis
from lda_stage.sklearn.summary import (
    Summary,
    reduce_labelled_partitions,
    require_residuals,
    summarize_partitions,
    summarize_rows,
)
from lda_stage.sklearn.validation import (
    ARRAY_OPTIONS,
    are_valid_arrays,
    check_array_like,
    convert_labels,
    get_label_name,
    get_pandas_column_names,
)


class UnsolvedAttributeError(DataError, AttributeError):
    """The rows given to `partial_fit` do not determine a model yet. `hasattr`, `dir` and the HTML repr handle this."""


@dataclass(frozen=True)
class _FitResult:
    solution: Solution
    settings: FitConfig  # at the time of the fit; `set_params` can change the estimator's parameters afterwards
    feature_names: list[str]
    label_name: str
    basis: Basis | None
    has_pending_warnings: bool = False  # solved during pickling, so the warnings are due on first use
    diagnostics: dict[str, Any] | None = None  # set if `solution` no longer has the residuals that they require

    @cached_property
    def model(self) -> Model:
        """Its labels are class indices, because Arrow cannot represent every label dtype that scikit-learn accepts."""
        feature_schema = FeatureSchema(tuple(map(NumericFeature, self.feature_names)))
        class_indices = pa.array(np.arange(len(self.solution.statistics.labels)))
        model = build_model(
            self.solution, self.settings, feature_schema, self.label_name, class_indices, basis=self.basis
        )
        return replace(model, compute_diagnostics=partial(dict, self.diagnostics)) if self.diagnostics else model

    def drop_residuals(self) -> _FitResult:
        """Return this result without the residuals of the row-space solver, which determine the training rows."""
        statistics = self.solution.statistics
        if not isinstance(statistics, RowStatistics) or not statistics.has_residuals:
            return self
        discriminant = self.solution.discriminant
        scatter = compress_scatter(self.solution.scatter, discriminant.projection, discriminant.priors)
        solution = replace(self.solution, statistics=statistics.drop_residuals(), scatter=scatter)
        return replace(self, solution=solution, diagnostics=self.model.diagnostics)


class FisherLDA(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Fisher's linear discriminant analysis. The parameters correspond to the keys under `fit` in a config.

    `priors` may also be a sequence in the order of the sorted classes. Prediction uses only the retained components.
    Data on which the stage would exit with code 3 raises ValueError; after `partial_fit`, on first use of the model.
    """

    _loaded_model: Model | None = None  # set only by `load`
    _summary: Summary | None = None  # None in a loaded estimator
    _fit_result: _FitResult | None = None  # None in a loaded estimator, and after `partial_fit` until first use
    _declared_classes: np.ndarray | None = None  # the `classes` argument of `partial_fit`
    _fitted_classes: np.ndarray  # the elements of `classes_` that have a positive total weight
    _column_names: list[str] | None = None  # of a DataFrame for which scikit-learn sets no `feature_names_in_`
    _label_name: str

    def __init__(
        self,
        n_components: int | None = None,
        *,
        basis: str = "linear",
        knots: int | str = "auto",
        centers: int = 512,
        select: int | None = None,
        explained: float | None = None,
        extra_components: int = 0,
        shrinkage: float | str = 0.0,
        priors: Any = "proportional",
        pooling: str = "by_size",
        scaling: str = "whiten",
        center: bool = True,
        precision: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.basis = basis
        self.knots = knots
        self.centers = centers
        self.select = select
        self.explained = explained
        self.extra_components = extra_components
        self.shrinkage = shrinkage
        self.priors = priors
        self.pooling = pooling
        self.scaling = scaling
        self.center = center
        self.precision = precision

    @classmethod
    def load(cls, path: Any, **options: Any) -> Self:
        """Return a fitted estimator that wraps a stored model. Accepts the arguments of `lda_stage.load`."""
        from lda_stage.output.model_files import load

        model = load(path, **options)
        names = ("shrinkage", "priors", "pooling", "scaling", "center", "select", "precision", "extra_components")
        parameters = {
            name: model.settings[name] for name in (*names, "basis", "knots", "centers") if name in model.settings
        }
        if isinstance(parameters["priors"], dict):
            parameters["priors"] = model.discriminant.priors
        estimator = cls(model.n_discriminants, **parameters)
        estimator._loaded_model = model
        estimator._fitted_classes = model.classes
        estimator.classes_ = model.classes
        estimator.n_features_in_ = model.encoder.n_input_features
        return estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the sampled input rows and the residuals.

        The solver may require them, so a pending solve runs first.
        """
        state = dict(super().__getstate__())
        if self._summary is None:
            return state
        if self._fit_result is None and len(self._summary.sample_rows):
            with suppress(ValueError):  # later batches may resolve it; otherwise first use raises it
                state["_fit_result"] = replace(self._solve_model(), has_pending_warnings=True)
        state["_summary"] = self._summary.drop_sample_rows().drop_residuals()
        if fit_result := state.get("_fit_result"):
            state["_fit_result"] = fit_result.drop_residuals()
        return state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. Dask collections are read by partition, and sparse matrices by row block."""
        basis = estimate_training_basis(X, y, sample_weight, self._parse_parameters([]))
        with self._restore_on_error():
            try:
                for precision in (self.precision, "float64"):
                    summary = self._summarize_data(
                        X, y, sample_weight, precision, basis, reset=True, is_incremental=False
                    )
                    self._set_summary(summary, declared_classes=None)
                    result = self._solve_model()
                    if not result.solution.needs_float64:
                        break
            except OutlierDominatedError as error:
                if is_dask(X):
                    raise
                raise self._locate_outliers(error, X) from None
            self._summary = summary.drop_sample_rows()
            self._set_fit_result(result)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows. `classes` fixes the output columns; without it, any batch may add a class.

        A basis is estimated from the first batch, and is then fixed.
        """
        if self._is_loaded:
            raise DataError("partial_fit cannot update a loaded model. Run the stage again, or call fit.")
        previous_summary = self._summary
        declared_classes = self._declared_classes
        if classes is not None:
            if declared_classes is not None and not np.array_equal(np.unique(classes), declared_classes):
                raise DataError(
                    f"classes must equal its value in the first call: {format_names(declared_classes.tolist())}."
                )
            declared_classes = np.unique(classes)
        settings = self._parse_parameters([])
        if previous_summary is None:
            basis = estimate_training_basis(X, y, sample_weight, settings, declared_classes)
        else:
            basis = previous_summary.basis
        if settings.basis != (basis.kind if basis else "linear"):
            raise DataError("basis cannot change between calls of partial_fit. Call fit to restart.")
        with self._restore_on_error():
            # Always float64: earlier batches cannot be read again if float32 proves too imprecise.
            summary = self._summarize_data(
                X, y, sample_weight, "float64", basis, reset=previous_summary is None, is_incremental=True
            )
            self._set_summary(previous_summary.merge(summary) if previous_summary else summary, declared_classes)
        return self

    @contextmanager
    def _restore_on_error(self) -> Iterator[None]:
        """Roll back a failed fit, which would otherwise leave the new feature names with the previous model."""
        previous_state = vars(self).copy()
        try:
            yield
        except BaseException:
            self.__dict__ = previous_state
            raise

    def _summarize_data(
        self, X: Any, y: Any, sample_weight: Any, precision: Any, basis: Basis | None, reset: bool, is_incremental: bool
    ) -> Summary:
        settings = replace(self._parse_parameters([]), precision=precision)
        self._label_name = get_label_name(y)
        if not is_dask(X):
            check_array_like(X)
        if not reset:
            self._check_column_order(X)
        if is_dask(X) or is_dask(y) or is_dask(sample_weight):
            from lda_stage.executor.collections import create_empty_like

            validate_data(self, create_empty_like(X) if is_dask(X) else X, reset=reset, skip_check_array=True)
            summary = summarize_partitions(X, y, sample_weight, settings, is_incremental, basis)
        else:
            validate = partial(validate_data, self, reset=reset, skip_check_array=are_valid_arrays(X, y))
            summary = summarize_rows(X, y, sample_weight, settings, is_incremental, basis, validate)
        if reset:
            self._column_names = None if hasattr(self, "feature_names_in_") else get_pandas_column_names(X)
        return summary

    def _set_summary(self, summary: Summary, declared_classes: np.ndarray | None) -> None:
        dtype = object if summary.has_object_labels else None
        observed_classes = np.array(sorted(summary.labels), dtype=dtype)
        if declared_classes is not None:
            undeclared_classes = set(observed_classes.tolist()) - set(declared_classes.tolist())
            if undeclared_classes:
                raise DataError(
                    f"y contains {format_names(sorted(undeclared_classes))}, "
                    f"but classes is {format_names(declared_classes.tolist())}."
                )
        self.classes_ = observed_classes if declared_classes is None else declared_classes
        self._declared_classes = declared_classes
        self._fitted_classes = np.array(summary.statistics.labels, dtype=dtype)
        self._summary = summary
        self._fit_result = None
        self._loaded_model = None

    def _locate_outliers(self, error: OutlierDominatedError, X: Any) -> DataError:
        """Return `error` extended by the minimum and maximum of its column, with their row numbers."""
        column = check_array(X, **ARRAY_OPTIONS)[:, [error.column]]
        values = get_dense_rows(column, 0, sys.maxsize)[:, 0]
        extremes = ((float(values[index]), f"row {index + 1:,}") for index in (values.argmin(), values.argmax()))
        return error.add_value_range(self._get_feature_names(), *extremes)

    def _get_feature_names(self) -> list[str]:
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        return [f"x{index}" for index in range(self.n_features_in_)]

    def _check_column_order(self, X: Any) -> None:
        """Reject reordered columns with non-string names, which scikit-learn would read by position."""
        expected = self._column_names
        names = get_pandas_column_names(X) if expected else None
        if expected and names and names != expected and set(names) == set(expected):
            raise DataError(
                f"X has the columns {format_names(names)}; expected the order of the fit: {format_names(expected)}."
            )

    def _parse_parameters(self, classes: list[Any]) -> FitConfig:
        """Validate the parameters by the config's rules. Explicit priors are ignored with fewer than two `classes`."""
        parameters = vars(self) | {"components": self.n_components}
        if not isinstance(self.priors, str | None):
            parameters["priors"] = self._map_priors(classes) if len(classes) > 1 else None
        overrides = {
            field.name: parse_value(field, parameters[field.name], field.name)
            for field in fields(FitConfig)
            if parameters.get(field.name) not in (None, field.default)
        }
        settings = FitConfig(**overrides)
        if settings.components and settings.explained:
            raise ValueError("n_components and explained both set the number of components. Set only one.")
        if settings.select and settings.basis != "linear":
            raise ValueError(
                f"select requires basis='linear'; found {settings.basis!r}. Select the columns of X first."
            )
        return settings

    def _map_priors(self, classes: list[Any]) -> dict[str, float]:
        if isinstance(self.priors, Mapping):
            return {str(label): float(prior) for label, prior in self.priors.items()}
        if len(self.priors) != len(classes):
            raise DataError(
                f"priors has {len(self.priors)} values; expected one for each class: {format_names(classes)}."
            )
        return {str(label): float(prior) for label, prior in zip(classes, self.priors, strict=True)}

    def _solve_model(self) -> _FitResult:
        summary = self._summary
        assert summary
        require_residuals(summary.statistics)
        all_classes = self.classes_.tolist()
        fitted_classes = self._fitted_classes.tolist()
        settings = self._parse_parameters(all_classes)
        if isinstance(settings.priors, dict) and len(fitted_classes) < len(all_classes):
            empty_classes = set(map(str, set(all_classes) - set(fitted_classes)))
            priors = {label: prior for label, prior in settings.priors.items() if label not in empty_classes}
            settings = replace(settings, priors=priors)
        names = self._get_feature_names()
        epsilons = np.broadcast_to(summary.epsilons, len(names))
        solution = fit_statistics(
            summary.statistics,
            fitted_classes,
            settings,
            names,
            epsilons,
            lambda: summary.sample_rows,
            basis=summary.basis,
        )
        solution = append_extra_components(solution, settings.extra_components, len(names))
        return _FitResult(solution, settings, names, self._label_name, summary.basis)

    def _set_fit_result(self, result: _FitResult) -> None:
        self._fit_result = result
        for message in result.solution.warnings:
            warnings.warn(message, stacklevel=3)

    @property
    def _is_loaded(self) -> bool:
        return self._loaded_model is not None

    def _get_model(self) -> Model:
        """Return the model that computes all scores, after solving any batches that `partial_fit` added."""
        if self._loaded_model is not None:
            return self._loaded_model
        if self._fit_result is None:
            check_is_fitted(self, "classes_")
            self._set_fit_result(self._solve_model())
        elif self._fit_result.has_pending_warnings:
            self._set_fit_result(replace(self._fit_result, has_pending_warnings=False))
        assert self._fit_result
        return self._fit_result.model

    def _get_model_for_attribute(self) -> Model:
        try:
            return self._get_model()
        except DataError as error:
            raise UnsolvedAttributeError(str(error)) from None

    def _get_linear_model(self) -> Model:
        model = self._get_model_for_attribute()
        if model.basis:
            raise AttributeError(
                f"With basis={model.basis.kind!r}, the scores are not linear in X, so there is no scalings_, xbar_, "
                "coef_ or intercept_. Use feature_importances_."
            )
        return model

    def _get_selected_columns(self) -> np.ndarray | None:
        """Return the sorted indices of the columns of X that the model uses, or None if it uses all columns."""
        if self._fit_result is None or not self._fit_result.solution.steps:
            return None
        return self._fit_result.solution.selected_indices

    def to_model(self) -> Model:
        """Return the fitted `lda_stage.Model`. The features of an array are named x0, x1, and so on."""
        model = self._get_model()
        if self._is_loaded:
            return model
        assert self._fit_result
        model = self._fit_result.drop_residuals().model
        labels = pa.array(self._fitted_classes)
        with suppress(pa.ArrowInvalid):  # bytes that are not UTF-8
            labels = labels.cast(unify_label_types([labels.type]) or labels.type)
        return replace(model, labels=labels)

    def _pad_features(self, values: np.ndarray) -> np.ndarray:
        """Expand the first axis from the model's features to all columns of X, with zeros for unselected columns."""
        selected_columns = self._get_selected_columns()
        if selected_columns is None:
            return values
        padded_values = np.zeros((self.n_features_in_, *values.shape[1:]))
        padded_values[selected_columns] = values
        return padded_values

    def _pad_classes(self, values: np.ndarray, fill_value: float, axis: int = -1) -> np.ndarray:
        """Expand `axis` from `_fitted_classes` to `classes_`, with `fill_value` for the classes without rows."""
        if len(self._fitted_classes) == len(self.classes_):
            return values
        is_fitted = np.isin(self.classes_, self._fitted_classes)
        padded_values = np.insert(values, 0, fill_value, axis)
        return padded_values.take(is_fitted.cumsum() * is_fitted, axis)

    @property
    def scalings_(self) -> np.ndarray:
        """(n_features, n_components); the scores are (X - xbar_) @ scalings_."""
        return self._pad_features(self._get_linear_model().projection)

    @property
    def xbar_(self) -> np.ndarray:
        return self._pad_features(self._get_linear_model().center)

    @property
    def coef_(self) -> np.ndarray:
        """(n_classes, n_features), or one row for two classes; `decision_function` is X @ coef_.T + intercept_."""
        return self._compute_decision_coefficients()[0]

    @property
    def intercept_(self) -> np.ndarray:
        return self._compute_decision_coefficients()[1]

    def _compute_decision_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef_` and `intercept_`. A class without rows has zero coefficients and an intercept of -inf."""
        discriminant = self._get_linear_model().discriminant
        origin, slopes, intercepts = discriminant.logit_coefficients
        intercepts = intercepts - slopes @ (origin + discriminant.center @ discriminant.projection)
        intercepts = self._pad_classes(intercepts, -np.inf)
        coefficients = self._pad_classes(self._pad_features(discriminant.projection @ slopes.T), 0).T
        if len(intercepts) == 2:
            return np.diff(coefficients, axis=0), np.diff(intercepts)
        return coefficients, intercepts

    @property
    def feature_importances_(self) -> np.ndarray:
        """(n_columns,) the importances that `show` lists. Only a model with a basis has them; they sum to 1."""
        model = self._get_model_for_attribute()
        if not model.basis:
            raise AttributeError("feature_importances_ requires basis='spline' or 'rbf'. Use coef_.")
        importances = {effect["feature"]: effect["importance"] for effect in model.diagnostics["effects"]}
        return np.array([importances[name] for name in model.feature_schema.column_names])

    @property
    def selected_(self) -> np.ndarray:
        """The indices of the columns of X that `select` selected, in selection order. Without `select`, all indices."""
        model = self._get_model_for_attribute()
        if not model.candidate_schema or model.basis:
            return np.arange(self.n_features_in_)
        names = model.features if self._is_loaded else self._get_feature_names()
        column_indices = {name: index for index, name in enumerate(names)}
        return np.array([column_indices[step["feature"]] for step in model.diagnostics["steps"]])

    @property
    def priors_(self) -> np.ndarray:
        return self._pad_classes(self._get_model_for_attribute().discriminant.priors, 0)

    @property
    def means_(self) -> np.ndarray:
        model = self._get_model_for_attribute()
        means = self._summary.statistics.means if self._summary else model.scatter.means  # also unselected columns
        return self._pad_classes(means[:, : self.n_features_in_], np.nan, axis=0)

    @property
    def eigenvalues_(self) -> np.ndarray:
        return self._get_model_for_attribute().eigenvalues

    @property
    def explained_variance_ratio_(self) -> np.ndarray:
        return self._get_model_for_attribute().explained_variance_ratio

    def _apply_model(self, method: Callable[[Model, Any], np.ndarray], X: Any) -> np.ndarray:
        """Return `method(model, X)` after scikit-learn's validation, with one row for each row of X."""
        model = self._get_model()
        if is_dask(X):
            from lda_stage.executor.collections import reduce_partitions

            def process_partition(x: Any) -> list[np.ndarray]:
                return [self._apply_model(method, x)] if x.shape[0] else []

            results = reduce_partitions(process_partition, add, X)
            return np.concatenate(results) if results else method(model, np.empty((0, model.encoder.n_input_features)))
        check_array_like(X)
        if self._is_loaded:  # the model reads tables by column name, and applies its own missing-value rule
            return method(model, X)
        self._check_column_order(X)
        selected_columns = self._get_selected_columns()
        # The model rejects non-finite values in the columns that it takes, so those require no separate pass.
        X = validate_data(self, X, reset=False, ensure_all_finite=selected_columns is not None, **ARRAY_OPTIONS)
        try:
            return method(model, X if selected_columns is None else X[:, selected_columns])
        except DataError:
            assert_all_finite(X, estimator_name=type(self).__name__, input_name="X")  # scikit-learn's message
            raise

    def transform(self, X: Any) -> np.ndarray:
        return self._apply_model(Model.transform, X)

    def predict(self, X: Any) -> np.ndarray:
        predictions = self._apply_model(Model.predict, X)
        if self._is_loaded:
            return predictions
        return self._fitted_classes[predictions].astype(self.classes_.dtype, copy=False)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._pad_classes(self._apply_model(Model.predict_proba, X), 0)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        from scipy.special import log_softmax

        return log_softmax(self._compute_logits(X), axis=1)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log posteriors up to a constant per row; with two classes, the log odds of the second."""
        logits = self._compute_logits(X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def _compute_logits(self, X: Any) -> np.ndarray:
        scores = self._apply_model(Model.transform, X)
        return self._pad_classes(self._get_model().discriminant.compute_logits(scores), -np.inf)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. With Dask collections, the rows and their labels are computed in one graph."""
        if not (is_dask(X) or is_dask(y) or is_dask(sample_weight)):
            return super().score(X, convert_labels(y), sample_weight)

        def sum_weights(x: Any, y: Any, weights: Any) -> np.ndarray:
            """Return the weight of the correctly classified rows and the weight of all rows."""
            total_weight = len(y) if weights is None else np.sum(np.asarray(weights))
            accuracy = self.score(x, y, weights) if total_weight else 0.0
            return np.array([accuracy * total_weight, total_weight], float)

        self._get_model()  # solve once, not in each task
        correct_weight, total_weight = reduce_labelled_partitions(sum_weights, add, X, y, sample_weight)
        if not total_weight:
            raise DataError("X has no rows with a positive sample_weight, so the accuracy is undefined.")
        return float(correct_weight / total_weight)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        component_count = self._get_model_for_attribute().n_components
        if not self._is_loaded:  # a loaded model selects its columns by name, from a table of any width
            self._n_features_out = component_count
            ClassNamePrefixFeaturesOutMixin.get_feature_names_out(self, input_features)  # validates input_features
        return np.array([f"ld{index + 1}" for index in range(component_count)], dtype=object)
