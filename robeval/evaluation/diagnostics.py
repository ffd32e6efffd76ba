"""Checks that say when a robust accuracy should not be believed, and what to do about it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from robeval.defenses.defense import CLASSIFIER
from robeval.evaluation.findings import BLIND_FALLBACK, FALLBACKS, SQUARE_FALLBACK, Findings
from robeval.evaluation.report import AttackResult, Diagnostic
from robeval.evaluation.statistics import Accuracy, chance_of_fall_in_draws
from robeval.gradients.traits import MISLEADING, MISSING, NOT_FINITE, ZERO

UNBOUNDED, AGREEMENT = "unbounded-attack", "gradient-agreement"
RIVALS = {"blind": "blind-attack", "gradient-free": "gradient-free-attack"}
DEAR = (UNBOUNDED, RIVALS["blind"], AGREEMENT, RIVALS["gradient-free"])
STAGE_GRADIENT = "gradient:"
NO_WHITE_BOX = "No white-box attack ran."
_DIFFERENTIATING = ("white-box", "targeted", "blind")
_PARTS = 5
_UNRECORDED = "The run did not record this."


def outcome(name: str, fault: str | None, success: str) -> Diagnostic:
    return Diagnostic(name=name, passed=fault is None, detail=fault or success)


def not_run(name: str, reason: str) -> Diagnostic:
    return Diagnostic(name=name, passed=None, detail=reason)


def of_models(clean: Accuracy, classes: int, findings: Findings) -> Iterator[Diagnostic]:
    fault = (
        f"Clean accuracy cannot be told from chance (1 in {classes}). Check the labels and the "
        "classifier's normalisation, or use more images."
    )
    at_chance = clean.interval[0] <= 1 / classes
    yield outcome("clean-accuracy", fault if at_chance else None, "It is above chance.")
    if findings.training is None:
        yield from (not_run(name, _UNRECORDED) for name in ("evaluation-mode", "logits"))
        return
    fault = (
        f"Batch norm or dropout is in training mode in {', '.join(findings.training)}. A module "
        "that was wholly in training mode ran in evaluation mode. Call .eval() on it."
    )
    success = "No batch norm or dropout is in training mode."
    yield outcome("evaluation-mode", fault if findings.training else None, success)
    fault = (
        "The classifier returns probabilities or other squashed scores, which weaken gradient "
        "attacks. The attacks were given the scores from before that. Make it return logits."
    )
    yield outcome("logits", fault if findings.probabilities else None, "It returns logits.")


def of_attacks(
    attacks: Sequence[AttackResult], stages: Sequence[str], masked: Mapping[str, str]
) -> Iterator[Diagnostic]:
    for stage in (*stages, CLASSIFIER):
        fault = _masking(stage, masked[stage], attacks) if stage in masked else None
        yield outcome(STAGE_GRADIENT + stage, fault, "It passes a gradient.")
    yield _gradient_flow(attacks, masked)
    adaptive = any(attack.knowledge == "white-box" for attack in attacks)
    fault = (
        "No untargeted attack differentiated the whole defense, so the figure is too high. "
        "Run the default attack."
    )
    yield outcome("adaptive-attack", None if adaptive else fault, "An attack knew the defense.")
    names = ", ".join(attack.name for attack in attacks if attack.outside_threat_model)
    fault = f"Images from {names} lay outside the threat model, and were projected. Check its eps."
    yield outcome("threat-model", fault if names else None, "Every image lay inside it.")


def _masking(stage: str, cause: str, attacks: Sequence[AttackResult]) -> str:
    names = {attack.name for attack in attacks}
    modes = sorted({a.gradients[stage] for a in attacks if stage in a.gradients})
    said = [f"The gradient of '{stage}' {cause}."]
    if modes:
        said.append(f"It was taken as {', '.join(modes)}.")
    if added := [name for name in FALLBACKS if name in names]:
        said.append(f"robeval added {' and '.join(added)}.")
    if stage == CLASSIFIER:
        said.append(
            "Make its rounding, detach or NumPy steps a defense stage, so that BPDA applies."
        )
    elif "surrogate" not in modes:
        said.append("If the stage is far from the identity, give it a stand_in.")
    return " ".join(said)


def _gradient_flow(attacks: Sequence[AttackResult], masked: Mapping[str, str]) -> Diagnostic:
    if not any(attack.knowledge in _DIFFERENTIATING for attack in attacks):
        return not_run("gradient-flow", "No attack took a gradient.")
    fault = None
    if stalled := max(attack.stalled for attack in attacks):
        fault = (
            f"{stalled} images never had a gradient. Use the margin loss if logits are huge, "
            "bpda for a stage that blocks them, or --attack square."
        )
    for stage, cause in masked.items():
        if cause not in (MISSING, ZERO, NOT_FINITE, MISLEADING):
            fault = f"'{stage}' {cause}. Mend that, as the true gradient may be much stronger."
    return outcome("gradient-flow", fault, "Gradients reached every image.")


def convergence(curves: Mapping[str, Tensor], standing: Tensor) -> Diagnostic:
    """`curves` holds each white-box attack's margins: images x parts of the attack, with gaps."""
    curves = {name: own for name, own in curves.items() if (~own.isnan()).any(0).sum() >= _PARTS}
    if not standing.any():
        return outcome("convergence", None, "No image stands.")
    if not curves:
        return not_run("convergence", f"No white-box attack logged its loss over {_PARTS} steps.")
    settled = [name for name, curve in curves.items() if not _is_rising(curve[standing])]
    fault = (
        f"The loss of {', '.join(curves)} was still rising at the end, on the images that stand. "
        "Raise the budget or the steps."
    )
    return outcome("convergence", None if settled else fault, "The loss had levelled off.")


def _is_rising(curves: Tensor) -> bool:
    """Did the last fifth gain a tenth of all that was gained, beyond what noise would give?"""
    seen = [row for row in (curve[~curve.isnan()] for curve in curves) if len(row) > 1]
    if not seen:
        return False
    fifths = torch.tensor([_first_and_last_fifths(row) for row in seen])
    first, before, last = fifths.T
    rises = last - before
    error = rises.std() / len(rises) ** 0.5 if len(rises) > 1 else 0
    return bool(rises.mean() - 2 * error > 0.1 * (last - first).mean().abs())


def _first_and_last_fifths(curve: Tensor) -> list[float]:
    """The start, the best before the last fifth, and the best within it."""
    *earlier, last = (float(part.max()) for part in curve.tensor_split(min(len(curve), _PARTS)))
    return [float(curve[0]), max(earlier), last]


def rivalry(kind: str, white_box: Tensor, rival: Tensor, draws: int | None) -> Diagnostic:
    """From each image's share of correct draws. `draws` is None for a deterministic model."""
    beaten = rival.mean() < white_box.mean() and (
        draws is None or chance_of_fall_in_draws(white_box, rival, draws) < 0.05
    )
    figures = f"{rival.mean():.1%} against {white_box.mean():.1%}, on {len(rival)} images"
    fault = (
        f"A {kind} attack beat the white-box ones ({figures}), so their gradients mislead. "
        f"Run --attack {'pgd-blind' if kind == 'blind' else 'square'} too, and try bpda."
    )
    return outcome(
        RIVALS[kind], fault if beaten else None, f"It did no better than noise explains: {figures}."
    )


def averaging(specs: Sequence[Mapping[str, Any]]) -> Diagnostic:
    """Of a random defense's white-box attacks. Momentum averages over draws too."""
    averaged = any(
        spec["draws"] > 1 or spec.get("momentum") or spec.get("arguments", {}).get("eot_iter")
        for spec in specs
    )
    fault = (
        "The defense is random, but each step followed a single draw, so the figure is too high. "
        "Set attack.draws=20, or run the default attack."
    )
    return outcome("eot", None if averaged else fault, "An attack averaged over draws.")


def step_loss(
    attacks: Sequence[AttackResult], specs: Sequence[Mapping[str, Any]]
) -> Iterator[Diagnostic]:
    wanted = [
        a
        for a, spec in zip(attacks, specs, strict=True)
        if spec.get("step_loss") and spec.get("step_loss_weight")
    ]
    if logged := [attack for attack in wanted if attack.log]:
        idle = ", ".join(attack.name for attack in logged if not any(attack.log["step_loss"]))
        fault = (
            f"The step loss of {idle} was always zero, so it changed nothing. It needs a sampler "
            "that has its levels, under the exact or surrogate gradient."
        )
        yield outcome("step-loss", fault if idle else None, "It took part.")


def unbounded(shares: Tensor, classes: int) -> Diagnostic:
    """From the shares of correct draws, on images that are mostly right when clean."""
    if not len(shares):
        return not_run(UNBOUNDED, "Its images were wrong without an attack.")
    figures = f"{shares.mean():.1%} on {len(shares)} images"
    fault = (
        f"An attack that may change every pixel freely left {figures}, which is above chance, so "
        "its gradients mislead. Try another gradient mode, and --attack square."
    )
    return outcome(UNBOUNDED, fault if shares.mean() > 1 / classes else None, f"It left {figures}.")


def called_for(checks: Sequence[Diagnostic]) -> Iterator[str]:
    """The fallbacks that failed checks call for."""
    failed = {check.name for check in checks if check.passed is False}
    if failed & {"gradient-flow", UNBOUNDED, RIVALS["gradient-free"]}:
        yield SQUARE_FALLBACK
    if RIVALS["blind"] in failed:
        yield BLIND_FALLBACK
