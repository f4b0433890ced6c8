"""The table that shows the effect of INT8 quantisation."""

from collections.abc import Mapping

from robustseg.deploy.quantization_delta import QuantizationDelta
from robustseg.formats.tables import MISSING_VALUE, Table, format_decimal


def build_quantization_table(deltas: Mapping[str, QuantizationDelta]) -> Table:
    """Return the mIoU, pixel agreement and latency before and after INT8, for each entry of `deltas`."""
    column_names = ["images", "mIoU before", "after", "change", "pixel agreement (%)", "ms before", "after"]
    rows = []
    for name, delta in deltas.items():
        before, after = delta.miou
        scores = map(format_decimal, (before, after))
        difference = MISSING_VALUE if before is None or after is None else f"{after - before:+.1f}"
        times = (f"{milliseconds:,.1f}" for milliseconds in delta.milliseconds)
        rows.append([name, f"{delta.images:,}", *scores, difference, format_decimal(delta.agreement), *times])
    return Table("INT8", column_names, rows)
