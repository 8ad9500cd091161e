"""Runs a command so that it reads back what it writes, while the user's files stay as they are."""

from .box import MODES, Sandbox
from .job import Job

__all__ = ["MODES", "Job", "Sandbox"]
