"""Until the doctor imports this from the package."""

from rlvr_lab.sandbox.microvm import image_folder

__all__ = ["image_folder"]
