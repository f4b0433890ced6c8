"""Label Studio's JSON export: one file of tasks for a project."""

import re
from pathlib import Path
from typing import Any

from robustseg.data.annotations.base import TableWriter
from robustseg.data.annotations.polygon_writer import PolygonWriter
from robustseg.data.annotations.record_files import SingleFileSource
from robustseg.formats.images import Pixels
from robustseg.formats.label_studio import read_label_studio
from robustseg.formats.label_studio_table import LabelStudioTable, encode_labeling_config, encode_task
from robustseg.formats.shape_records import RecordFile
from robustseg.formats.sizes import get_size


class LabelStudioWriter(PolygonWriter, TableWriter):
    """Writes a task with one prediction for each image, and the labelling interface that shows them."""

    filename, table_class = "label-studio.json", LabelStudioTable

    def encode(self, mask: Pixels, image_name: str) -> dict[str, Any]:
        return encode_task(self.trace_labelled_polygons(mask), get_size(mask), image_name)

    def encode_shared_files(self) -> dict[str, bytes]:
        colors_by_label = {label: self.colors[index] for label, index in self.label_indices.items()}
        return {"label-studio.xml": encode_labeling_config(colors_by_label)}


class LabelStudioSource(SingleFileSource):
    """A task without a submitted annotation is not a sample."""

    format_name = "label-studio"
    writer_class = LabelStudioWriter
    suffix = ".json"
    declares_labels = False
    # An object with COCO's keys is not a task, although an attribute in it may have one of these names.
    signature = re.compile(
        rb'(?s)\A(?![^\[{]*\{.*"(file_name|category_id|categories)"\s*:).*?'
        rb'("(result|completed_by|total_annotations|(polygon|brush|rectangle|ellipse)labels)"\s*:|"format"\s*:\s*"rle")'
    )

    @classmethod
    def read_file(cls, path: Path) -> RecordFile:
        return read_label_studio(path)
