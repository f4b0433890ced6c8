"""Logs a run's settings and metrics to MLflow. A resumed run continues its MLflow run.

python examples/mlflow_tracking.py streets runs/tracked --tracking-uri sqlite:///mlflow.db
"""

import argparse
import os
from collections.abc import Mapping

import robustseg

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

from mlflow import MlflowClient

_RUN_ID_FILE = "mlflow-run-id.txt"


class MlflowLogger(robustseg.Callback):
    """Logs to `experiment` at `tracking_uri`, which defaults to the variable MLFLOW_TRACKING_URI."""

    def __init__(self, experiment: str = "robustseg", tracking_uri: str | None = None) -> None:
        self.experiment, self.tracking_uri = experiment, tracking_uri

    def on_start(self, run: robustseg.TrainingRun) -> None:
        # The client is created here, since with `devices` this callback is sent to another process.
        self.client, run_id_path = MlflowClient(self.tracking_uri), run.directory / _RUN_ID_FILE
        if run.step and run_id_path.exists():
            self.run_id = run_id_path.read_text(encoding="utf-8")
            return
        experiment = self.client.get_experiment_by_name(self.experiment)
        experiment_id = (
            experiment.experiment_id if experiment else self.client.create_experiment(self.experiment)
        )
        self.run_id = self.client.create_run(experiment_id, run_name=run.directory.name).info.run_id
        run_id_path.write_text(self.run_id, encoding="utf-8")
        for key, value in run.settings.items():
            self.client.log_param(self.run_id, key, value)

    def on_log(self, run: robustseg.TrainingRun, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.client.log_metric(self.run_id, name, value, step=run.step)

    def on_end(self, run: robustseg.TrainingRun) -> None:
        self.client.log_artifact(self.run_id, str(run.directory / "recipe.yaml"))
        self.client.set_terminated(self.run_id)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--recipe")
    parser.add_argument("--tracking-uri")
    arguments = parser.parse_args()
    logger = MlflowLogger(tracking_uri=arguments.tracking_uri)
    robustseg.train(arguments.data, arguments.out, arguments.recipe, callbacks=[logger])


if __name__ == "__main__":
    main()
