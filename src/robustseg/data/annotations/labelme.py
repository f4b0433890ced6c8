"""The LabelMe format: one JSON file for each image."""

import re
from contextlib import suppress
from pathlib import Path

from robustseg.data.annotations.base import FileWriter
from robustseg.data.annotations.polygon_writer import PolygonWriter
from robustseg.data.annotations.record_files import PerImageSource
from robustseg.errors import UserError
from robustseg.formats.images import Pixels
from robustseg.formats.labelme import encode_labelme, read_labelme
from robustseg.formats.shape_records import ImageRecord
from robustseg.formats.sizes import get_size


class LabelMeWriter(PolygonWriter, FileWriter):
    """Writes files that embed their image."""

    directory, suffix = "labelme", ".json"

    def encode(self, mask: Pixels, image_name: str) -> bytes:
        return self.encode_with_image(mask, image_name, None)

    def encode_with_image(self, mask: Pixels, image_name: str, rgb: Pixels | None) -> bytes:
        return encode_labelme(self.trace_labelled_polygons(mask), get_size(mask), image_name, rgb)


class LabelMeSource(PerImageSource):
    """A file labels the image with its stem or, if there is none, the image that `imagePath` names."""

    format_name = "labelme"
    writer_class = LabelMeWriter
    suffix = ".json"
    signature = re.compile(rb'"(shapes|imageData)"\s*:')
    declares_labels = False
    ignored_label = "__ignore__"

    @classmethod
    def list_image_names(cls, path: Path) -> list[str]:
        with suppress(UserError):  # Reading the sample reports it.
            return [path.stem, *read_labelme(path).image_names]
        return [path.stem]

    def read_record(self, path: Path) -> ImageRecord:
        return read_labelme(path)
