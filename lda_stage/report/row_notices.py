"""Descriptions of the rows that had missing values or unseen categories, for the log and the report."""

from dataclasses import dataclass

from lda_stage.output.manifest import RunMetrics

_MAX_LISTED_COLUMNS = 12
_TITLES_BY_MISSING_POLICY = {"skip": "Rows skipped", "mean": "Rows imputed"}


@dataclass(frozen=True)
class RowNotice:
    title: str
    description: str
    is_warning: bool = False


def build_row_notices(metrics: RunMetrics) -> list[RowNotice]:
    """Return a notice for each category of irregular rows in `metrics`. Skipped rows are a warning."""
    notices = []
    rows = metrics.rows
    if rows.incomplete:
        title = _TITLES_BY_MISSING_POLICY.get(metrics.missing or "", "Rows with missing values")
        description = (
            f"{rows.incomplete:,} of {rows.read:,} ({rows.incomplete / rows.read:.1%}), "
            f"for missing values{_format_column_counts(metrics.missing_counts)}"
        )
        notices.append(RowNotice(title, description, is_warning=metrics.missing == "skip"))
    if metrics.unfitted_row_count:
        description = (
            f"{metrics.unfitted_row_count:,} that have scores, for missing values in features that fit.select "
            "dropped; input.missing: mean would fit them"
        )
        notices.append(RowNotice("Rows skipped by the fit", description, is_warning=True))
    if metrics.unseen_counts:
        column_counts = _format_column_counts(metrics.unseen_counts)
        description = f"rows scored as the infrequent category or the mean,{column_counts}"
        notices.append(RowNotice("Infrequent or unseen values", description))
    return notices


def _format_column_counts(row_counts: dict[str, int]) -> str:
    """Return " in 'a' (3), 'b' (1)" for the columns with the largest `row_counts`, or "" if there are none."""
    if not row_counts:
        return ""
    listed_names = sorted(row_counts, key=lambda name: -row_counts[name])[:_MAX_LISTED_COLUMNS]
    description = ", ".join(f"{name!r} ({row_counts[name]:,})" for name in listed_names)
    if omitted_count := len(row_counts) - len(listed_names):
        description += f", and {omitted_count:,} more columns that manifest.json lists"
    return f" in {description}"
