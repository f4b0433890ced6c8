"""The format "CVAT for images 1.1": one XML file for a task or a project."""

import re
from pathlib import Path

from robustseg.data.annotations.base import TableWriter
from robustseg.data.annotations.polygon_writer import PolygonWriter
from robustseg.data.annotations.record_files import SingleFileSource
from robustseg.formats.cvat import read_cvat
from robustseg.formats.cvat_table import CvatTable, encode_cvat_entry
from robustseg.formats.images import Pixels
from robustseg.formats.shape_records import RecordFile
from robustseg.formats.sizes import get_size


class CvatWriter(PolygonWriter, TableWriter):
    """Writes polygons with `source="auto"`."""

    filename, table_class = "cvat.xml", CvatTable

    def encode(self, mask: Pixels, image_name: str) -> str:
        return encode_cvat_entry(self.trace_labelled_polygons(mask), get_size(mask), image_name)


class CvatSource(SingleFileSource):
    """The classes are in the order of the file's `<labels>`."""

    format_name = "cvat"
    writer_class = CvatWriter
    suffix = ".xml"
    signature = re.compile(rb"<annotations[\s>]")

    @classmethod
    def read_file(cls, path: Path) -> RecordFile:
        return read_cvat(path)
