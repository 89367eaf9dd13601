"""Streaming metrics whose states merge across workers."""

from slotrec.metrics.base import Mean, Metric
from slotrec.metrics.click import ClickMetrics, RealMetrics

__all__ = ["ClickMetrics", "Mean", "Metric", "RealMetrics"]
