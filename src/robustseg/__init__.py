"""Semantic segmentation that keeps working in domains it never saw."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robustseg.errors import translate_import_errors
from robustseg.system.log_handler import install_log_handler

if TYPE_CHECKING:
    from robustseg.analysis.cost import cost
    from robustseg.analysis.cost_results import Cost, CostComparison
    from robustseg.analysis.explain import explain
    from robustseg.config.loader import recipe
    from robustseg.config.presets import recipes
    from robustseg.data.autodetect.init import Draft, init
    from robustseg.data.check import Check, SplitSummary, check
    from robustseg.deploy.export import Export, export
    from robustseg.deploy.quantization_delta import QuantizationDelta
    from robustseg.errors import UserError
    from robustseg.evaluation.evaluate import evaluate
    from robustseg.evaluation.results import DatasetScore, Evaluation, Protocol
    from robustseg.formats.bands import InputFormat
    from robustseg.formats.intensity import IntensityRange
    from robustseg.formats.selection import SelectedImage, Selection
    from robustseg.inference.loading import load
    from robustseg.inference.model import Model
    from robustseg.inference.overlay import draw_overlay
    from robustseg.inference.postprocess import Prediction
    from robustseg.inference.predict import predict
    from robustseg.models.heads.base import Head, HeadOutput
    from robustseg.models.weights.robustnet_import import import_checkpoint
    from robustseg.objectives.base import MicroBatch, Objective, TrainingContext
    from robustseg.objectives.selective_whitening import SelectiveWhitening
    from robustseg.quickstart import demo
    from robustseg.reports.report import report
    from robustseg.reports.schema import ModelResult, Report
    from robustseg.selection.api import select
    from robustseg.studies.compare import compare
    from robustseg.studies.results import Comparison, SeedStatistics
    from robustseg.system.memory import enable_heap_tuning
    from robustseg.training.api import adapt, distill, train
    from robustseg.training.callbacks import Callback, TrainingRun

__all__ = [
    "Callback",
    "Check",
    "Comparison",
    "Cost",
    "CostComparison",
    "DatasetScore",
    "Draft",
    "Evaluation",
    "Export",
    "Head",
    "HeadOutput",
    "InputFormat",
    "IntensityRange",
    "MicroBatch",
    "Model",
    "ModelResult",
    "Objective",
    "Prediction",
    "Protocol",
    "QuantizationDelta",
    "Report",
    "SeedStatistics",
    "SelectedImage",
    "Selection",
    "SelectiveWhitening",
    "SplitSummary",
    "TrainingContext",
    "TrainingRun",
    "UserError",
    "adapt",
    "check",
    "compare",
    "cost",
    "demo",
    "distill",
    "draw_overlay",
    "enable_heap_tuning",
    "evaluate",
    "explain",
    "export",
    "import_checkpoint",
    "init",
    "load",
    "predict",
    "recipe",
    "recipes",
    "report",
    "select",
    "train",
]

# Imported on first use, so that `--help` and exported models do not need torch.
_MODULE_BY_NAME = {
    "Callback": "training.callbacks",
    "Check": "data.check",
    "Comparison": "studies.results",
    "Cost": "analysis.cost_results",
    "CostComparison": "analysis.cost_results",
    "DatasetScore": "evaluation.results",
    "Draft": "data.autodetect.init",
    "Evaluation": "evaluation.results",
    "Export": "deploy.export",
    "Head": "models.heads.base",
    "HeadOutput": "models.heads.base",
    "InputFormat": "formats.bands",
    "IntensityRange": "formats.intensity",
    "MicroBatch": "objectives.base",
    "Model": "inference.model",
    "ModelResult": "reports.schema",
    "Objective": "objectives.base",
    "Prediction": "inference.postprocess",
    "Protocol": "evaluation.results",
    "QuantizationDelta": "deploy.quantization_delta",
    "Report": "reports.schema",
    "SeedStatistics": "studies.results",
    "SelectedImage": "formats.selection",
    "Selection": "formats.selection",
    "SelectiveWhitening": "objectives.selective_whitening",
    "SplitSummary": "data.check",
    "TrainingContext": "objectives.base",
    "TrainingRun": "training.callbacks",
    "UserError": "errors",
    "adapt": "training.api",
    "check": "data.check",
    "compare": "studies.compare",
    "cost": "analysis.cost",
    "demo": "quickstart",
    "distill": "training.api",
    "draw_overlay": "inference.overlay",
    "enable_heap_tuning": "system.memory",
    "evaluate": "evaluation.evaluate",
    "explain": "analysis.explain",
    "export": "deploy.export",
    "import_checkpoint": "models.weights.robustnet_import",
    "init": "data.autodetect.init",
    "load": "inference.loading",
    "predict": "inference.predict",
    "recipe": "config.loader",
    "recipes": "config.presets",
    "report": "reports.report",
    "select": "selection.api",
    "train": "training.api",
}

install_log_handler()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)  # Slow to import.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'robustseg' has no attribute '{name}'")
    with translate_import_errors():
        return getattr(import_module(f"robustseg.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
