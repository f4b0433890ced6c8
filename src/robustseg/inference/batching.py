"""Grouping a stream of images into batches, and keeping an accelerator one batch ahead of the consumer."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, groupby
from typing import NamedTuple

from robustseg.formats.images import Pixels
from robustseg.formats.sizes import Size
from robustseg.inference.backends.base import Backend
from robustseg.inference.postprocess import Prediction, start_download


class BatchKey(NamedTuple):
    """What the images of one batch have in common."""

    image_size: Size
    output_size: Size
    resize: int | None = None


def predict_in_batches[Item](
    items: Iterable[Item],
    get_image: Callable[[Item], Pixels],
    get_key: Callable[[Item], BatchKey],
    get_backend: Callable[[BatchKey], Backend],
) -> Iterator[tuple[Item, Prediction]]:
    """Yield each of `items`, in order, with the prediction for `get_image(item)`.

    Consecutive items with the same `get_key(item)` are batched for `get_backend(key)`. If it is asynchronous,
    a batch is yielded after the next has been queued, so the consumer's work overlaps with the device's.
    """
    queued: list[tuple[Item, Prediction]] = []
    try:
        for key, group in groupby(items, get_key):
            backend = get_backend(key)
            for batch in batched(group, backend.get_batch_size(key.image_size), strict=False):
                predictions = backend.predict_batch(list(map(get_image, batch)), key.output_size)
                results = list(zip(batch, predictions, strict=True))
                if backend.is_asynchronous:
                    for prediction in predictions:
                        start_download(prediction)
                    results, queued = queued, results
                yield from results
    except Exception:
        yield from queued
        raise
    yield from queued
