"""The run report and the comparison page, each a self-contained HTML file."""

import json
import math
from itertools import pairwise
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from negaposi_recipe.evaluation.comparison import Comparison, System, compare_systems
from negaposi_recipe.metrics.definitions import get_metric
from negaposi_recipe.metrics.rows import strip_speaker_tags
from negaposi_recipe.metrics.statistics import Estimate
from negaposi_recipe.reporting import paper, tables
from negaposi_recipe.reporting.plots import plot_curves
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.types import Span
from negaposi_recipe.utils.filesystem import read_json, read_text

CHARTED_METRICS = ("first_error_probability", "error_probability", "perplexity")
_TEMPLATES = Environment(
    loader=PackageLoader("negaposi_recipe.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)


def _compute_shade(p: float) -> float:
    """Map `p` from [1e-5, 1] to [0, 1] on a log scale."""
    return round(1 + math.log10(max(p, 1e-5)) / 5, 2)


_TEMPLATES.globals.update(
    number=tables.format_number, interval=tables.format_interval, shade=_compute_shade, get_metric=get_metric
)


def _split_at_spans(text: str, marks: list[Span]) -> list[str]:
    """Return alternating unmarked and marked substrings. JavaScript's UTF-16 offsets differ from Python's."""
    return [text[start:end] for start, end in pairwise([0, *(edge for mark in marks for edge in mark), len(text)])]


def _build_replies_data(systems: list[System], splits: list[str]) -> dict[str, Any]:
    turns = []
    for split in splits:
        for i, rows in enumerate(zip(*(system.rows[split] for system in systems), strict=True)):
            context_row = max(rows, key=lambda row: (bool(row.knowledge), bool(row.prompt)))
            replies = [
                [
                    _split_at_spans(strip_speaker_tags(row.prediction), system.scores[split].unsupported[i]),
                    row.finished is False,
                ]
                for row, system in zip(rows, systems, strict=True)
            ]
            turns.append(
                [split, context_row.id, context_row.prompt, context_row.knowledge, context_row.reference, replies]
            )
    return {"systems": [system.name for system in systems], "splits": splits, "turns": turns}


def _build_common_context(systems: list[System], splits: list[str]) -> dict[str, Any]:
    reasons = {
        reason: None for system in systems for split in splits for reason in system.scores[split].missing.values()
    }
    return {
        "replies": _build_replies_data(systems, splits),
        "missing": list(reasons),
        "signature": json.dumps(systems[0].get_signature(splits), indent=2),
    }


def _build_bar_charts(comparison: Comparison) -> dict[str, dict[str, dict[str, Estimate]]]:
    """Return each group's estimate by split and metric, for the splits that have bad replies."""
    return {
        split: {
            key: {name: results[key].estimate for name, results in groups.items() if key in results}
            for key in CHARTED_METRICS
            if any(key in results for results in groups.values())
        }
        for split, groups in comparison.results.items()
        if any(CHARTED_METRICS[0] in results for results in groups.values())
    }


def render_comparison_page(comparison: Comparison) -> str:
    return _TEMPLATES.get_template("comparison.html").render(
        names=list(comparison.groups),
        tables=tables.build_comparison_tables(comparison),
        legend=tables.LEGEND,
        bar_charts=_build_bar_charts(comparison),
        **_build_common_context(comparison.systems, list(comparison.results)),
    )


def _build_verdicts(comparison: Comparison) -> dict[str, dict[str, Any]]:
    """Return how errors and good replies changed, for each split with bad replies and a base model's scores."""
    verdicts = {}
    for split, groups in comparison.results.items():
        before, *_, after = [*groups.values(), *groups.values()]
        if len(groups) > 1 and "first_error_probability" in after:
            keys = [
                key
                for key in ("first_error_probability", "error_probability", "unmarked_probability", "perplexity")
                if key in after
            ]
            low, high = after[keys[0]].difference.get_interval() or (0, 0)  # type: ignore[union-attr]
            answer = "Yes" if high < 0 else "No, they became more likely" if low > 0 else "Not clearly"
            verdicts[split] = {"answer": answer, "rows": {key: (before[key], after[key]) for key in keys}}
    return verdicts


def render_report_page(run: RunDirectory, system: System, base: System | None) -> str:
    config, state = run.read_config(), run.read_state()
    row = paper.find_nearest_row(config) if state.opendialkg_format else None
    samples = run.samples_path
    systems = [base, system] if base else [system]
    comparison = compare_systems(systems) if system.rows else Comparison({}, {})
    return _TEMPLATES.get_template("report.html").render(
        name=system.name,
        config=config,
        steps=state.exported_step,
        config_yaml=read_text(run.config_path),
        results=comparison.results,
        metrics={key: get_metric(key) for key in comparison.list_metric_keys()},
        overlap={
            split: (round(count), len(system.rows[split]))
            for split, scores in system.scores.items()
            if (count := scores.get_values().get("train_overlap"))
        },
        verdicts=_build_verdicts(comparison),
        paper_row=row,
        paper=paper.get_paper_scores(row) if row else {},
        curves=plot_curves(run.read_log()),
        samples=read_json(samples) if samples.exists() else [],
        **_build_common_context(systems, list(system.rows)),
    )
