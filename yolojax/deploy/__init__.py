"""From a detector to a bundle that ATC can compile, and checking a bundle or a device against it."""

from yolojax.deploy.bundle import Bundle
from yolojax.deploy.exporting import export
from yolojax.deploy.report import Cause, Report
from yolojax.deploy.verifying import verify

__all__ = ["Bundle", "Cause", "Report", "export", "verify"]
