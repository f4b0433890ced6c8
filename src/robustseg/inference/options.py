"""The options with which a model is loaded and run."""

from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, TypeAdapter

from robustseg.errors import format_argument, select_wording
from robustseg.formats.bands import BandList
from robustseg.formats.intensity import FixedIntensityRange
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.sizes import PixelCount
from robustseg.formats.validation import parse_list, validate_content

NO_RESIZE: Final = "none"


def _parse_resize(value: object) -> object:
    """Validate `value` as one type. A union would report a separate error for each of its members."""
    return value if value in (None, NO_RESIZE) else TypeAdapter(PixelCount).validate_python(value)


_Name = Annotated[str, BeforeValidator(str)]  # Also accepts a `torch.device`.
_Scale = Annotated[float, Field(ge=0.1, le=4)]


class InferenceOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The validated keyword arguments of `robustseg.load`, which documents each field."""

    device: _Name = "auto"
    precision: _Name = "auto"
    runtime: _Name = "auto"
    resize: Annotated[int | Literal["none"] | None, PlainValidator(_parse_resize)] = None
    scales: Annotated[list[_Scale], Field(min_length=1, max_length=12), BeforeValidator(parse_list)] = [1.0]
    flip: bool = False
    tile: PixelCount | None = None
    head: Any = None  # A subclass of `Head`, or its import path.
    bands: BandList | None = None
    intensity_range: FixedIntensityRange | None = None

    @classmethod
    def from_arguments(cls, **arguments: object) -> Self:
        """Return the options for `arguments`, which may be command-line strings such as "1024x512".

        An invalid value raises a UserError that names its argument.
        """
        for name, value in arguments.items():
            validate_content(cls, {name: value}, select_wording(cli=format_argument(name), python="load"))
        return cls.model_validate(arguments)

    @property
    def tta_view_count(self) -> int:
        """The number of views of each image that test-time augmentation averages."""
        return len(self.scales) * (2 if self.flip else 1)

    def resolve_resize(self, metadata: ModelMetadata) -> int | None:
        """Return the input pixel count: `resize`, or else that of `metadata`. None means no resizing."""
        return None if self.resize == NO_RESIZE else self.resize or metadata.resize
