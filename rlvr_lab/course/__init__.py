"""The lessons: finding them, running them without a browser, and opening them in JupyterLab."""

from rlvr_lab.course.lab import open_lab
from rlvr_lab.course.lessons import LessonResult, run_lessons

__all__ = ["LessonResult", "open_lab", "run_lessons"]
