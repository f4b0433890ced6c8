"""Checking and loading the teacher and the unlabelled images of distillation and self-training."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from robustseg.config.inheritance import find_teacher_model
from robustseg.config.schema import UserConfig
from robustseg.data.unlabelled import UnlabelledSample, find_unlabelled_files
from robustseg.data.unlabelled_scan import measure_page_sizes
from robustseg.data.video_frames import sample_video_frames
from robustseg.dataloading.pooling import PooledDataset
from robustseg.errors import UserError, format_truncated_list
from robustseg.formats.bands import RGB_CHANNEL_COUNT, describe_bands, require_bands
from robustseg.formats.class_names import match_class_names
from robustseg.formats.images import ImagePage, list_pages
from robustseg.formats.metadata import WEIGHTS_FILE, read_metadata
from robustseg.formats.video import is_video
from robustseg.models.optimize import prepare_for_inference
from robustseg.models.weights.serialization import load_for_inference
from robustseg.objectives.distillation import Teacher
from robustseg.system.device import DTYPES, DeviceContext
from robustseg.training.timer import Timer


def list_distillation_files(user_config: UserConfig) -> dict[str, list[Path]]:
    """Return the files that the keys `teacher` and `unlabelled` of `user_config` name, by key."""
    files = {}
    if user_config.teacher:
        files["teacher"] = [find_teacher_model(user_config.teacher) / WEIGHTS_FILE]
    if user_config.unlabelled:
        files["unlabelled"] = find_unlabelled_files(Path(user_config.unlabelled).expanduser())
    return files


def check_teacher_classes(teacher: str, classes: Sequence[str]) -> None:
    """Raise `UserError` if the model at `teacher` lacks one of `classes`."""
    teacher_classes = read_metadata(find_teacher_model(teacher)).classes
    if missing := [
        name for name in match_class_names(classes, teacher_classes) if name not in teacher_classes
    ]:
        raise UserError(
            f"teacher='{teacher}' has no class {format_truncated_list(missing, 20)}. Its classes are "
            f"{format_truncated_list(teacher_classes, 20)}. Use its names in the data set, or fine-tune it."
        )


def check_base_classes(weights: str, classes: Sequence[str]) -> None:
    """Raise `UserError` unless `classes`, those of the labelled data, are those of the model `weights`."""
    model_classes = read_metadata(Path(weights).expanduser()).classes
    classes = match_class_names(classes, model_classes)
    if unknown := [name for name in classes if name not in model_classes]:
        raise UserError(
            f"Cannot adapt '{weights}': it has no class {format_truncated_list(unknown, 20)}. Its classes "
            f"are {format_truncated_list(model_classes, 20)}. Use its names in the data set, or fine-tune it."
        )
    if missing := [name for name in model_classes if name not in classes]:
        raise UserError(
            f"Cannot adapt '{weights}': the labelled data has no class {format_truncated_list(missing, 20)}, "
            "which the model would lose. Pass the data that it was trained on."
        )


def read_unlabelled_samples(
    path: str | None, dataset: PooledDataset, timer: Timer | None = None
) -> list[UnlabelledSample]:
    """Return a sample like those of `dataset` for each image and sampled video frame in `path`.

    An unreadable file raises `UserError`. `timer` is paused while videos are decoded, which happens once.
    """
    if not path:
        return []
    source, input_format = Path(path).expanduser(), dataset.input_format
    files, bands = find_unlabelled_files(source), input_format.bands
    pages = [page for file in files if not is_video(file) for page in list_pages(file, bands)]
    sizes = measure_page_sizes(source, pages, input_format)
    if (videos := list(filter(is_video, files))) and bands:
        require_bands(bands, RGB_CHANNEL_COUNT, videos[0])
    with (timer or Timer()).pause_timing():
        frames = sample_video_frames(videos)
    reference_pixel_count = dataset.median_pixel_count if dataset.has_fixed_pitch else None
    samples = [
        UnlabelledSample(page, size, dataset.classes, None, reference_pixel_count)
        for page, size in zip(pages, sizes, strict=True)
    ]
    return samples + [
        UnlabelledSample(ImagePage(frame.file), frame.read_size(), dataset.classes, frame) for frame in frames
    ]


def load_teacher(
    teacher: str | None, dataset: PooledDataset, student_resize: int | None, device_context: DeviceContext
) -> Teacher | None:
    """Return the model at `teacher`, if any, on `device_context`, to predict the classes of `dataset`.

    It rescales the student's crops from the input pixel count `student_resize` to its own.
    """
    if not teacher:
        return None
    directory = find_teacher_model(teacher)
    metadata = read_metadata(directory)
    if metadata.input_format.channel_count != dataset.input_format.channel_count:
        raise UserError(
            f"teacher='{teacher}' reads {describe_bands(metadata.bands)}, but the data has "
            f"{describe_bands(dataset.input_format.bands)}. Select the teacher's with `bands`."
        )
    network = prepare_for_inference(
        load_for_inference(directory, metadata), device_context.device, DTYPES[device_context.precision]
    )
    class_indices = [
        metadata.classes.index(name) for name in match_class_names(dataset.classes, metadata.classes)
    ]
    native_pixel_count = dataset.median_pixel_count
    scale = math.sqrt((metadata.resize or native_pixel_count) / (student_resize or native_pixel_count))
    return Teacher(network, torch.tensor(class_indices, device=device_context.device), scale)
