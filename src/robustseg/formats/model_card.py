"""The model card: a `README.md` in each model directory, which the Hugging Face Hub displays."""

from robustseg.formats.bands import describe_bands
from robustseg.formats.metadata import ModelMetadata, format_adaptation_note
from robustseg.formats.sizes import describe_resize
from robustseg.formats.tables import Table, escape_markdown

MODEL_CARD_FILE = "README.md"

_FRONT_MATTER = """---
library_name: robustseg
pipeline_tag: image-segmentation
tags: [semantic-segmentation, domain-generalization]
---"""
_USAGE = """```python
import robustseg

model = robustseg.load("hf://USER/MODEL")  # Or the path of this directory.
mask = model.predict("image.png")  # Indices into model.classes.
```"""


def summarize_metadata(metadata: ModelMetadata) -> dict[str, object]:
    """Return the main facts in `metadata` by their labels. An unknown one is None."""
    architecture, score = metadata.architecture, metadata.validation
    return {
        "Backbone": architecture.backbone,
        "Head": architecture.head,
        "Input": f"{describe_bands(metadata.bands)}, at {describe_resize(metadata.resize)}",
        "Training data": ", ".join(metadata.datasets) or None,
        "Adapted to": ", ".join(metadata.adapted_to) or None,
        "Training steps": metadata.step,
        "Validation mIoU": score and f"{score.miou:.1f} on {score.images:,} images of the training domain",
    }


def render_model_card(metadata: ModelMetadata) -> str:
    """Return the Markdown that describes the model with `metadata`."""
    classes = list(zip(range(len(metadata.classes)), metadata.classes, metadata.colours, strict=True))
    paragraphs = [
        _FRONT_MATTER,
        "# Semantic segmentation model",
        Table.from_fields("Model", summarize_metadata(metadata)).to_markdown(),
        escape_markdown(format_adaptation_note(metadata.adapted_to)) if metadata.adapted_to else "",
        "## Usage",
        _USAGE,
        "## Classes",
        Table("Index", ["Class", "Colour"], classes).to_markdown(),
        "## Licence",
        escape_markdown(f"The initial weights: {metadata.weights_licence or 'licence not recorded'}."),
        "The terms of the training data also apply, and many data sets allow only research use. Check both, "
        "then add a `license` to this file's header.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
