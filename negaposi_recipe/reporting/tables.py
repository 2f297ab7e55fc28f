"""Scores and comparisons as text, Markdown, LaTeX and CSV tables. The HTML pages use the same cells."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tabulate import tabulate

from negaposi_recipe.evaluation.comparison import Comparison, Result
from negaposi_recipe.metrics.definitions import SPAN_METRICS, get_metric, list_metric_keys
from negaposi_recipe.metrics.statistics import CONFIDENCE_LEVEL, Estimate
from negaposi_recipe.reporting import paper

NOT_AVAILABLE = "n/a"
SECTIONS = {
    "the paper's columns": paper.COLUMNS,
    "faithfulness": ("unsupported", "kf1", "kf1_grounded", "ef1", "copied"),
    "other overlap": ("bleu2", "sacrebleu", "nist", "perplexity"),
    "degeneracy": ("length", "empty", "cut_off", "distinct2", "repetition"),
}
LEGEND = (
    "Brackets are 95% intervals and p is a paired bootstrap test against the first row, both from resampling "
    "dialogues; * is p < 0.05, not corrected for the number of tests. Neither covers seed variance: "
    "the spread over seeds is shown where there are several."
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]  # a label that starts with a space marks a detail of the preceding row


def format_number(value: float | None) -> str:
    return NOT_AVAILABLE if value is None else f"{value:.2f}"


def format_interval(estimate: Estimate | None) -> str:
    bounds = estimate and estimate.get_interval()
    return f"[{bounds[0]:.2f}, {bounds[1]:.2f}]" if bounds else ""


def format_difference(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    p = estimate.get_p_value()
    return f"{estimate.value:+.2f}" + ("*" if p is not None and p < 1 - CONFIDENCE_LEVEL else "")


def format_estimate_with_interval(estimate: Estimate | None) -> str:
    return f"{format_number(estimate and estimate.value)} {format_interval(estimate)}"


def format_difference_with_interval(estimate: Estimate | None) -> str:
    return f"{format_difference(estimate)} {format_interval(estimate)}"


def _format_p_value(estimate: Estimate | None) -> str:
    p = estimate and estimate.get_p_value()
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def format_result_rows(name: str, results: Sequence[Result | None]) -> Iterator[list[str]]:
    yield [name, *(format_number(r and r.estimate.value) for r in results)]
    details = {
        " 95% interval": [format_interval(r and r.estimate) for r in results],
        " sd over seeds": [format_number(r.seed_sd) if r and r.seed_sd is not None else "" for r in results],
        " difference": [format_difference(r and r.difference) for r in results],
        " its interval": [format_interval(r and r.difference) for r in results],
        " p": [_format_p_value(r and r.difference) for r in results],
    }
    yield from ([label, *cells] for label, cells in details.items() if any(cells))


def build_comparison_tables(comparison: Comparison) -> list[Table]:
    keys = comparison.list_metric_keys()
    sections = {
        "marked errors": tuple(SPAN_METRICS),
        "marked errors by type": tuple(key for key in keys if "/" in key and key.partition("/")[0] in SPAN_METRICS),
        **SECTIONS,
        "checkers and overlap": tuple(key for key in keys if key.startswith(("flagged/", "train_overlap"))),
    }
    return [
        Table(
            f"{split}: {section}",
            ["", *(get_metric(key).label for key in metrics)],
            [
                row
                for name, results in groups.items()
                for row in format_result_rows(name, [results.get(key) for key in metrics])
            ],
        )
        for section, metrics in sections.items()
        for split, groups in comparison.results.items()
        if any(key in results for results in groups.values() for key in metrics)
    ]


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], style: str = "simple") -> str:
    align = ["left", *["right"] * (len(header) - 1)]
    return tabulate(rows, header, style, disable_numparse=True, colalign=align, preserve_whitespace=True)


def format_compact_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table without padding."""
    return re.sub(" +", " ", format_table(header, rows, "pipe"))


def format_scores_table(columns: Mapping[str, Mapping[str, float | None]]) -> str:
    keys = list_metric_keys(chain(*columns.values()))
    return format_table(
        ["", *columns], [[key, *(format_number(values.get(key)) for values in columns.values())] for key in keys]
    )


def render_text(comparison: Comparison) -> str:
    parts = (
        f"{table.title}\n{format_table(table.header, table.rows)}" for table in build_comparison_tables(comparison)
    )
    return "\n\n".join([*parts, LEGEND])


def render_markdown(comparison: Comparison) -> str:
    def escape_markdown(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text.replace("\n", " "))

    parts = []
    for table in build_comparison_tables(comparison):
        header, *rows = ([*map(escape_markdown, row)] for row in (table.header, *table.rows))
        parts.append(f"**{escape_markdown(table.title)}**\n\n{format_table(header, rows, 'pipe')}")
    return "\n\n".join([*parts, escape_markdown(LEGEND)])


def render_latex(comparison: Comparison) -> str:
    def escape_row(row: list[str]) -> list[str]:
        """Prevent LaTeX from reading a leading [ or * as an option of the previous row's line break."""
        return [f"({row[0]})" if row[0].startswith(("[", "*")) else row[0], *row[1:]]

    parts = (
        f"% {table.title!r}\n{format_table(table.header, [*map(escape_row, table.rows)], 'latex_booktabs')}"
        for table in build_comparison_tables(comparison)
    )
    return "\n\n".join([f"% Needs \\usepackage{{booktabs}}. {LEGEND}", *parts])


def render_csv(comparison: Comparison) -> str:
    def escape_formula(cell: str) -> str:
        """Prevent a spreadsheet from evaluating `cell` as a formula."""
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    def get_value_and_bounds(estimate: Estimate | None) -> list[float | None]:
        return [estimate.value, *(estimate.get_interval() or (None, None))] if estimate else [None] * 3

    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    value_columns, difference_columns = ["value", "low", "high", "seed_sd"], ["difference_low", "difference_high", "p"]
    writer.writerow(["split", "system", "seeds", "metric", *value_columns, "difference", *difference_columns])
    for split, groups in comparison.results.items():
        for name, results in groups.items():
            for metric in comparison.list_metric_keys():
                estimate, seed_sd, difference = results.get(metric, (None, None, None))
                numbers = [
                    *get_value_and_bounds(estimate),
                    seed_sd,
                    *get_value_and_bounds(difference),
                    difference and difference.get_p_value(),
                ]
                labels = [escape_formula(split), escape_formula(name), len(comparison.groups[name]), metric]
                writer.writerow([*labels, *(None if number is None else round(number, 4) for number in numbers)])
    return out.getvalue().removesuffix("\n")
