"""The table type and the number formats that the text and HTML reports share."""

from dataclasses import dataclass

METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "log_loss": "log loss",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
}


@dataclass(frozen=True)
class Table:
    """A table whose cells are already formatted as strings."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    n_text_columns: int = 1  # the leading columns, which are left-aligned; the others are numeric


def format_number(value: float | None, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits, or in full if it is an integer or has more integer digits."""
    if value is None:
        return "-"
    if abs(value) < 1e15 and (abs(value) >= 10**digits or value == round(value)):
        return f"{value + 0:,.0f}"  # adding 0 converts -0.0 to 0.0
    return f"{value:.{digits}g}"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage. A fraction below 1 is never rounded up to 100%."""
    if fraction is None:
        return "-"
    return f"{min(fraction, 0.9999) if fraction < 1 - 1e-12 else 1:.2%}"


def format_metric(name: str, value: float | None) -> str:
    """Format `value` of the metric `name`: an accuracy as a percentage, and any other as a decimal number."""
    if value is None or name.endswith("accuracy"):
        return format_percent(value)
    return f"{value:.2g}" if 0 < value < 0.001 else f"{value:.4f}"


def format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return "-"
    return "<1e-16" if p_value < 1e-16 else f"{p_value:.3g}"
