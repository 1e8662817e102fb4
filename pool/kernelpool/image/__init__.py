"""Builds the sandbox image from the recipe in kernel_image/."""

from .build import build_image, ensure_image, find_image

__all__ = ["build_image", "ensure_image", "find_image"]
