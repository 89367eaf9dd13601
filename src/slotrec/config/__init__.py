"""YAML to one frozen, typed `Job`. Errors carry file and line."""

from slotrec.config.job import Dataset, Job, Optimizer, Phase, Runner, Validation
from slotrec.config.keys import model_options, report_unread_hyper_parameters
from slotrec.config.load import load_job
from slotrec.config.overrides import Overrides

__all__ = [
    "Dataset",
    "Job",
    "Optimizer",
    "Overrides",
    "Phase",
    "Runner",
    "Validation",
    "load_job",
    "model_options",
    "report_unread_hyper_parameters",
]
