"""The base class of the writers of pre-labels: simplified polygons for a labelling tool."""

from robustseg.data.annotations.base import AnnotationWriter
from robustseg.formats.class_names import BACKGROUND_CLASS
from robustseg.formats.geometry import Points
from robustseg.formats.images import Pixels
from robustseg.formats.polygon_tracing import trace_polygons


class PolygonWriter(AnnotationWriter):
    """Every class but the background is a label."""

    @property
    def label_indices(self) -> dict[str, int]:
        """The class index of each label."""
        return {name: index for index, name in enumerate(self.classes) if name != BACKGROUND_CLASS}

    def trace_labelled_polygons(self, mask: Pixels) -> list[tuple[str, Points]]:
        """Return the label and the polygon of each region of `mask`, the largest first."""
        polygons = trace_polygons(mask, self.label_indices.values())
        return [(self.classes[class_index], points) for class_index, points in polygons]
