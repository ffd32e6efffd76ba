"""Write the JSON Schemas of run.json and report.json from their models."""

import json
from pathlib import Path

from pydantic import TypeAdapter

from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.runs.manifest import Manifest

FOLDER = Path(__file__).parents[1] / "robeval/runs/schemas"

for name, model in {"run": Manifest, "report": Report | CertifiedReport}.items():
    schema = TypeAdapter(model).json_schema(mode="serialization")
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    (FOLDER / f"{name}.schema.json").write_text(json.dumps(header | schema, indent=1) + "\n")
