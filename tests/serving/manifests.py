"""The deployment files, parsed."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def cluster():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def resources(name="rayservice.yaml"):
    documents = yaml.safe_load_all((ROOT / "deploy" / name).read_text())
    return {document["kind"]: document for document in documents}


def ray_service():
    return resources()["RayService"]


def serve_config():
    return yaml.safe_load(ray_service()["spec"]["serveConfigV2"])


def dockerfile():
    """Return the Dockerfile as pairs of an instruction and its arguments."""
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ")
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    return [tuple(line.split(maxsplit=1)) for line in lines]
