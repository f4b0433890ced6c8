"""The examples and settings at the end of a command's `--help`."""

from collections.abc import Iterable, Mapping

# The most used recipe keys, as example overrides.
TRAINING_SETTINGS = {
    "minutes=10": "Time budget. The step count is measured to fit it.",
    "steps=2000": "Step count, instead of minutes.",
    "weights=runs/a": "Fine-tune a model, or load the backbone from a file.",
    "backbone=NAME": "dinov2-base, resnet50, or another timm model.",
    "resize=1024x512": "Input pixel count. The aspect ratio is kept.",
    "crop=512": "Side of the training crop.",
    "batch_size=8": "Global batch size.",
    "method=isw": "baseline, ibn, sw, iternorm, iw, irw or isw.",
    "device=cpu": "auto, cpu, mps, cuda or cuda:N.",
    "seed=1": "Seed of the initial weights and of the samples.",
}


def format_epilog(*examples: str, settings: Mapping[str, str] | None = None) -> str:
    """Return help text with `examples`, each the arguments of a command line, and the `--set` `settings`."""
    title = "Examples:" if len(examples) > 1 else "Example:"
    paragraphs = [_format_verbatim(title, (f"robustseg {example}" for example in examples))]
    if settings:
        width = max(map(len, settings))
        lines = (f"{setting:<{width}}  {description}" for setting, description in settings.items())
        paragraphs.append(_format_verbatim("Most used settings, for --set:", lines))
        paragraphs.append("`robustseg recipes default` lists every key.")
    return "\n\n".join(paragraphs)


def _format_verbatim(title: str, lines: Iterable[str]) -> str:
    return "\n  ".join([f"\b\n{title}", *lines])  # typer does not wrap a paragraph that starts with \b.
