"""The report as JSON."""

import json
from dataclasses import asdict

from oomless.report.records import SCHEMA_VERSION, Report


def render(report: Report) -> str:
    return json.dumps({"schema_version": SCHEMA_VERSION, **asdict(report)}, indent=2) + "\n"
