"""The loop from `select` through fine-tuning to a score."""

import shutil

from support import TINY_SETTINGS

import robustseg
from robustseg.data.unlabelled import find_unlabelled_files


def test_selection_serves_fine_tuning_and_evaluation(day_dataset, night_dataset, tmp_path):
    base_run = robustseg.train(day_dataset, tmp_path / "base", **TINY_SETTINGS, resize=5000)
    field = shutil.copytree(night_dataset / "images/val", tmp_path / "field")
    robustseg.select(base_run, field, field / "selection", 2)
    assert find_unlabelled_files(field) == sorted(field.glob("*.png"))

    settings = TINY_SETTINGS | {"weights": base_run}
    run = robustseg.train([day_dataset, field / "selection"], tmp_path / "tuned", **settings)
    scores = [robustseg.evaluate(item, field / "selection").datasets["selection"] for item in (base_run, run)]
    assert [(score.images, score.trained_on) for score in scores] == [(2, 0), (2, 2)]
