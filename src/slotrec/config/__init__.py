"""YAML to one frozen, typed `Job`. Errors carry file and line."""

from slotrec.config.features import Feature, LabelRule
from slotrec.config.job import Dataset, Job, Optimizer, Periods, Phase, Runner, Validation, native_tree
from slotrec.config.keys import model_options, report_unread_hyper_parameters
from slotrec.config.load import load_job
from slotrec.config.overrides import Overrides

__all__ = [
    "Dataset",
    "Feature",
    "Job",
    "LabelRule",
    "Optimizer",
    "Overrides",
    "Periods",
    "Phase",
    "Runner",
    "Validation",
    "load_job",
    "model_options",
    "native_tree",
    "report_unread_hyper_parameters",
]
