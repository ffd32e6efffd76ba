"""Checks that say when a robust accuracy should not be believed."""

from collections.abc import Mapping, Sequence

from robeval.defenses.defense import CLASSIFIER
from robeval.evaluation.report import AttackResult, Diagnostic
from robeval.evaluation.statistics import Accuracy
from robeval.gradients.choice import BLIND
from robeval.gradients.traits import MISSING, NOT_FINITE, ZERO


def diagnose(
    clean: Accuracy, attacks: Sequence[AttackResult], classes: int, masked: Mapping[str, str]
) -> list[Diagnostic]:
    return [
        _clean_accuracy(clean, classes),
        _gradient_flow(attacks, masked),
        _adaptive(attacks),
        _threat_model(attacks),
    ]


def _outcome(name: str, fault: str | None, success: str) -> Diagnostic:
    return Diagnostic(name=name, passed=fault is None, detail=fault or success)


def _clean_accuracy(clean: Accuracy, classes: int) -> Diagnostic:
    fault = (
        f"Clean accuracy cannot be told from chance (1 in {classes}). Check the labels and the "
        "classifier's normalisation, or use more images."
    )
    at_chance = clean.interval[0] <= 1 / classes
    return _outcome("clean-accuracy", fault if at_chance else None, "It is above chance.")


def _gradient_flow(attacks: Sequence[AttackResult], masked: Mapping[str, str]) -> Diagnostic:
    if not any(attack.iterations for attack in attacks):
        return Diagnostic(name="gradient-flow", passed=None, detail="No attack took a gradient.")
    fault, notes = None, ["Gradients reached every image."]
    if stalled := max(attack.stalled for attack in attacks):
        remedy = (
            "The classifier passes none: make its rounding or NumPy steps a defense stage."
            if CLASSIFIER in masked
            else "Use the margin loss if logits are huge, or bpda for a stage that blocks them."
        )
        fault = f"{stalled} images never had a gradient, so the figure is too high. {remedy}"
    for stage, cause in masked.items():
        if modes := sorted({a.gradients[stage] for a in attacks if stage in a.gradients}):
            note = f"The gradient of '{stage}' {cause}; it was taken as {', '.join(modes)}."
            notes.append(note)
            if cause not in (MISSING, ZERO, NOT_FINITE):
                fault = f"{note} Mend that, as the true gradient may be much stronger."
    return _outcome("gradient-flow", fault, " ".join(notes))


def _adaptive(attacks: Sequence[AttackResult]) -> Diagnostic:
    adaptive = any(a.iterations and BLIND not in a.gradients.values() for a in attacks)
    fault = "No attack knew the whole defense, so the figure is too high. Run the default attack."
    return _outcome("adaptive-attack", None if adaptive else fault, "An attack knew the defense.")


def _threat_model(attacks: Sequence[AttackResult]) -> Diagnostic:
    names = ", ".join(attack.name for attack in attacks if attack.outside_threat_model)
    fault = f"Images from {names} lay outside the threat model, and were projected. Check its eps."
    return _outcome("threat-model", fault if names else None, "Every image lay inside it.")
