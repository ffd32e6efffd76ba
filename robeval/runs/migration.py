"""Reading the run.json of every released format."""

from typing import Any

from robeval.gradients.choice import BLIND
from robeval.runs.manifest import in_units

_PGD_GAINED = {"step_loss_levels": None, "step_loss_every": None, "step_loss_reduction": "sum"}


def migrated(stored: dict[str, Any], unit_facts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Format 1 as format 2. `unit_facts` holds those of each attack's first unit."""
    spec = stored["spec"]
    attacks = [
        {"target": None, "extrapolate": False}
        | (_PGD_GAINED if "step_loss" in attack else {})
        | attack
        for attack in spec["attacks"]
    ]
    knowledge = {}
    for attack in attacks:
        blind = BLIND in unit_facts.get(attack["name"], {}).get("gradients", {}).values()
        knowledge[attack["name"]] = (
            ("blind" if blind else "white-box") if attack["steps"] else "none"
        )
    samplers = any(
        stage["forward_steps"] > 1 or "t" in stage for stage in spec["defense"]["stages"]
    )
    return stored | {
        "format": 2,
        "spec": spec | {"attacks": attacks, "extra": [], "thorough": False},
        "units": in_units(stored["ids"], stored["unit_size"]),
        "files": stored["files"] and dict(zip(stored["ids"], stored["files"], strict=True)),
        "findings": {"random": samplers or stored["response"] is None, "masked": stored["masked"]},
        "knowledge": knowledge,
    }
