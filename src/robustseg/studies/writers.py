"""The output files of a study: its tables as Markdown, LaTeX and CSV, and its plot."""

import textwrap
from dataclasses import replace
from pathlib import Path

from robustseg.formats.atomic import atomic_write
from robustseg.formats.csv_files import CellValue
from robustseg.formats.redaction import redact_paths
from robustseg.formats.tables import Table, escape_latex, escape_markdown
from robustseg.reports.plotting import create_figure
from robustseg.studies.results import Comparison
from robustseg.studies.tables import build_comparison_tables

_NOTE_CHARACTERS_PER_INCH = 12


def write_comparison(comparison: Comparison, output_directory: Path) -> None:
    """Write `comparison` to `output_directory` as NAME.md, .tex, .csv and .png, without any absolute path."""
    comparison = replace(
        comparison,
        directories={
            variant: path.relative_to(output_directory) for variant, path in comparison.directories.items()
        },
        notes=list(map(redact_paths, comparison.notes)),
        failures=list(map(redact_paths, comparison.failures)),
    )
    tables = build_comparison_tables(comparison)
    paragraphs_by_suffix = {
        "md": [
            f"# {escape_markdown(comparison.title)}",
            *(table.to_markdown() for table in tables),
            *map(escape_markdown, comparison.footnotes),
        ],
        "tex": [*(table.to_latex() for table in tables), *map(escape_latex, comparison.footnotes)],
    }
    for suffix, paragraphs in paragraphs_by_suffix.items():
        with atomic_write(output_directory / f"{comparison.name}.{suffix}") as temp_path:
            temp_path.write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    with atomic_write(output_directory / f"{comparison.name}.csv") as temp_path:
        # The byte order mark makes spreadsheet programs decode the file as UTF-8.
        temp_path.write_text(_build_long_table(comparison).to_csv(), encoding="utf-8-sig", newline="")
    _plot_scores(comparison, output_directory / f"{comparison.name}.png")


def _build_long_table(comparison: Comparison) -> Table:
    """Return a table in long format, with one row of numeric values per variant and domain."""

    def build_record(variant: str, column: str) -> dict[str, CellValue]:
        scores = comparison.scores[variant][column]
        difference = comparison.compute_difference(variant, column)
        return {
            "run": variant,
            "domain": column,
            "mean": scores.mean,
            "sd": scores.std,
            "baseline": comparison.baselines[variant],
            "difference": difference.mean,
            "difference_sd": difference.std,
            "paper": comparison.paper.get(variant, {}).get(column),
            "paper_gain": comparison.compute_paper_gain(variant, column),
            **{f"seed_{seed}": scores.by_seed.get(seed) for seed in comparison.seeds},
            "folder": str(comparison.directories[variant]),
            "notes": " ".join(comparison.footnotes),
            "steps": comparison.training[variant]["steps"].mean,
            "minutes": comparison.training[variant]["minutes"].mean,
        }

    records = [
        build_record(variant, column) for variant in comparison.scores for column in comparison.columns
    ]
    title, *column_names = records[0]
    return Table(title, column_names, [list(record.values()) for record in records])


def _plot_scores(comparison: Comparison, path: Path) -> None:
    """Save a strip plot to `path`, with a panel per domain and a row per variant."""
    variants, columns = list(comparison.scores), comparison.columns
    width = max(7, 2 + 2.2 * len(columns))
    note_lines = textwrap.wrap(" ".join(comparison.footnotes), int(_NOTE_CHARACTERS_PER_INCH * width))
    height = 1.8 + 0.32 * len(variants) + 0.2 * len(note_lines)
    with create_figure(path, "\n".join([comparison.title, *note_lines]), width, height) as figure:
        panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
        legend_handles = {}
        for axes, column in zip(panels, columns, strict=True):
            for y, variant in enumerate(variants):
                if (scores := comparison.scores[variant][column]).mean is not None:
                    values = list(scores.by_seed.values())
                    (legend_handles["one seed"],) = axes.plot(
                        values, [y] * len(values), "o", color="C0", alpha=0.4
                    )
                    (legend_handles["mean"],) = axes.plot(scores.mean, y, "|", color="black", markersize=14)
                if variant in comparison.paper:
                    paper_score = comparison.paper[variant][column]
                    (legend_handles["the paper's"],) = axes.plot(paper_score, y, "x", color="C3")
            axes.set(title=column, xlabel="mIoU (%)", ylim=(len(variants) - 0.5, -0.5))
            axes.set_yticks(range(len(variants)), variants)
            axes.grid(axis="x", alpha=0.3)
        figure.legend(
            legend_handles.values(), legend_handles.keys(), loc="outside lower center", ncols=3, frameon=False
        )
