"""Callbacks, and the MLflow example."""

import threading

import pytest
from support import TINY_SETTINGS, read_model_json, read_training_log

import robustseg
from robustseg import UserError
from robustseg.training.callbacks import Callback

SETTINGS = TINY_SETTINGS | {"log_every": 2}


class Recorder(Callback):
    def __init__(self):
        self.events, self.rows = [], []

    def on_start(self, run):
        self.events.append(("start", run.step, run.step_count, run.settings["crop"]))

    def on_log(self, run, metrics):
        self.events.append(("log", run.step))
        self.rows.append({"step": run.step, **metrics})

    def on_validation(self, run, metrics):
        self.events.append(("validation", run.step, *metrics))

    def on_end(self, run):
        self.events.append(("end", robustseg.load(run.directory).classes == run.classes))


class FailAtStep(Callback):
    def __init__(self, step):
        self.step = step

    def on_log(self, run, metrics):
        if run.step == self.step:
            raise ConnectionError


def test_callback_receives_each_event_and_a_failure_resumes_exactly(day_dataset, tmp_path):
    run = robustseg.train(day_dataset, tmp_path / "run", callbacks=[recorder := Recorder()], **SETTINGS)
    final_events = [("validation", 4, "val_miou", "final_val_miou"), ("log", 4), ("end", True)]
    assert recorder.events == [("start", 0, 4, 48), ("log", 2), *final_events]
    assert recorder.rows == read_training_log(run)

    with pytest.raises(ConnectionError):
        robustseg.train(day_dataset, tmp_path / "resumed", callbacks=FailAtStep(2), **SETTINGS)
    resumed = robustseg.train(
        day_dataset, tmp_path / "resumed", callbacks=(recorder := Recorder()), **SETTINGS
    )
    assert recorder.events == [("start", 2, 4, 48), ("log", 2), *final_events]
    assert [row["loss"] for row in read_training_log(resumed)] == [
        row["loss"] for row in read_training_log(run)
    ]


@pytest.mark.parametrize("devices", [1, 2])
def test_request_stop_finishes_the_run_after_one_more_step(devices, day_dataset, tmp_path):
    class StopAtFirstLog(Callback):  # A local class, which pickle cannot send to a worker.
        def on_log(self, run, metrics):
            run.request_stop()

        def on_end(self, run):
            with (run.directory / "ended.txt").open("a") as file:
                file.write(f"{run.step} of {run.step_count}")

    settings = SETTINGS | {"steps": 50, "batch_size": 4}
    run = robustseg.train(day_dataset, tmp_path, devices=devices, callbacks=[StopAtFirstLog()], **settings)
    assert (run / "ended.txt").read_text() == "3 of 3"
    assert read_model_json(run / "model")["step"] == 3
    assert "final_val_miou" in read_training_log(run)[-1]
    assert robustseg.recipe(run / "recipe.yaml")["revisions"] == {"2": 3}
    assert not list(run.glob("checkpoint-*"))


def test_train_rejects_invalid_callbacks(day_dataset, tmp_path):
    with pytest.raises(UserError, match=r"instances of subclasses of robustseg\.Callback"):
        robustseg.train(day_dataset, tmp_path, callbacks=[Recorder], **SETTINGS)
    recorder = Recorder()
    recorder.lock = threading.Lock()
    with pytest.raises(UserError, match="Recorder cannot be sent to worker processes"):
        robustseg.train(day_dataset, tmp_path, devices=2, callbacks=[recorder], **SETTINGS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:mlflow")
def test_mlflow_example_logs_a_resumed_run_as_one_run(day_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow_tracking import MlflowClient, MlflowLogger

    uri, run = (tmp_path / "store").as_uri(), tmp_path / "run"
    with pytest.raises(ConnectionError):
        robustseg.train(day_dataset, run, callbacks=[FailAtStep(4), MlflowLogger("test", uri)], **SETTINGS)
    robustseg.train(day_dataset, run, callbacks=[MlflowLogger("test", uri)], **SETTINGS)
    client = MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    assert (tracked.info.status, tracked.data.params["crop"]) == ("FINISHED", "48")
    history = client.get_metric_history(tracked.info.run_id, "loss")
    assert [(item.step, item.value) for item in history] == [
        (row["step"], row["loss"]) for row in read_training_log(run)
    ]
    assert robustseg.recipe(next((tmp_path / "store").rglob("recipe.yaml")))["steps"] == 4
