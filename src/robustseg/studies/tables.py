"""The tables of a study's results, which are printed and written as Markdown and LaTeX."""

from typing import TYPE_CHECKING

from robustseg.formats.tables import MISSING_VALUE, Table

if TYPE_CHECKING:
    from robustseg.studies.results import Comparison, SeedStatistics


def build_comparison_tables(comparison: Comparison) -> list[Table]:
    """Return the non-empty tables of `comparison`: mIoU, differences, published mIoU and training cost."""
    columns, seed_count = comparison.columns, len(comparison.seeds)

    def format_statistics(statistics: SeedStatistics, sign: str = "") -> str:
        if statistics.mean is None:
            return MISSING_VALUE
        std = "" if statistics.std is None else f" ± {statistics.std:.1f}"
        completed_count = len(statistics.by_seed)
        seed_note = f" ({completed_count} of {seed_count})" if completed_count < seed_count else ""
        return f"{statistics.mean:{sign}.1f}{std}{seed_note}"

    def format_difference(variant: str, column: str) -> str:
        return format_statistics(comparison.compute_difference(variant, column), sign="+")

    def format_paper_score(variant: str, column: str) -> str:
        gain = comparison.compute_paper_gain(variant, column)
        return f"{comparison.paper[variant][column]:.2f}" + ("" if gain is None else f" ({gain:+.2f})")

    score_rows = [
        [variant, *map(format_statistics, by_column.values())]
        for variant, by_column in comparison.scores.items()
    ]
    difference_rows = [
        [f"{variant} - {baseline}", *(format_difference(variant, column) for column in columns)]
        for variant, baseline in comparison.baselines.items()
        if variant != baseline
    ]
    paper_rows = [
        [variant, *(format_paper_score(variant, column) for column in columns)]
        for variant in comparison.paper
    ]
    cost_rows = [
        [variant, f"{cost['steps'].mean:,.0f}", f"{cost['minutes'].mean:,.1f}"]
        for variant, cost in comparison.training.items()
        if cost["steps"].by_seed
    ]
    score_title = f"mIoU, mean ± s.d. of {seed_count} seeds" if seed_count > 1 else "mIoU, one seed"
    tables = [
        Table(score_title, columns, score_rows),
        Table("Difference, paired by seed", columns, difference_rows),
        Table("The paper's mIoU (and gain)", columns, paper_rows),
        Table("Training, mean of the seeds", ["steps", "minutes"], cost_rows),
    ]
    return [table for table in tables if table.rows]
