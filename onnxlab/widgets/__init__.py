"""Interactive views for Jupyter. They hold no analysis: whatever they show, a public call returns."""

from onnxlab.widgets.common.panel import views
from onnxlab.widgets.explorer.explorer import explore
from onnxlab.widgets.lab.lab import PatternLab

__all__ = ["PatternLab", "explore", "views"]
