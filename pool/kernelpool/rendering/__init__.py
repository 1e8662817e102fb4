"""A cell's outputs as the text that a model reads. All of it comes from a sandbox."""

from .folding import fold_frames
from .items import IMAGE_TYPES
from .page import Page

__all__ = ["IMAGE_TYPES", "Page", "fold_frames"]
