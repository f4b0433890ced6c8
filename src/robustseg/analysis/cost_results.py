"""The result of `cost`, and its table."""

from collections.abc import Mapping
from dataclasses import dataclass

from robustseg.formats.display import Block, Displayable
from robustseg.formats.tables import MISSING_VALUE, Table


@dataclass(frozen=True, repr=False)
class Cost(Displayable):
    """The computational cost of one network, for one image.

    Attributes:
        parameters: The parameter count, including the auxiliary head, as in the RobustNet paper.
        gmac: Billions of MACs in the convolutions as the paper defines them, without the auxiliary head.
            It equals `gmac_run` for a backbone that is not in the paper.
        gmac_run: Billions of MACs in all convolutions and matrix products as robustseg executes them.
        milliseconds: The median latency from an image to its mask.
        hardware: The precision and device with which the latency was measured.
    """

    parameters: int
    gmac: float
    gmac_run: float
    milliseconds: float
    hardware: str

    def _build_blocks(self) -> list[Block]:
        return [Table("Cost", [""], list(_format_fields(self).items()))]


class CostComparison(Displayable, dict[str, Cost]):
    """The result of `cost`: a dictionary of each method's `Cost`, which prints as one table.

    Attributes:
        paper_milliseconds: The paper's latency by method. It is empty unless the backbone and the image size
            are the paper's.
    """

    def __init__(self, costs: Mapping[str, Cost], paper_milliseconds: Mapping[str, float]) -> None:
        super().__init__(costs)
        self.paper_milliseconds = dict(paper_milliseconds)

    def _build_blocks(self) -> list[Block]:
        reference = next(iter(self.values()))
        column_names = [*_format_fields(reference), "time"]
        rows = [
            [method, *_format_fields(cost).values(), f"{cost.milliseconds / reference.milliseconds:.2f}×"]
            for method, cost in self.items()
        ]
        if self.paper_milliseconds:
            column_names.append("the paper's ms on an A100")
            for row in rows:
                row.append(str(self.paper_milliseconds.get(row[0], MISSING_VALUE)))
        return [Table("method", column_names, rows)]


def _format_fields(cost: Cost) -> dict[str, str]:
    return {
        "parameters": f"{cost.parameters:,}",
        "GMAC": f"{cost.gmac:.2f}",
        "GMAC as run": f"{cost.gmac_run:.2f}",
        f"ms, {cost.hardware}": f"{cost.milliseconds:,.1f}",
    }
