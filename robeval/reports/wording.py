"""Figures and specs in words, the same in every form of report."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from robeval.evaluation.report import AttackResult, Record, Report
from robeval.evaluation.statistics import Accuracy

EXTRA_TITLES = {"known-noise": "Attacker knows the noise", "8-bit": "Rounded to 8 bits"}
NORM_TITLES = {"linf": "L∞", "l2": "L2"}


def radius(threat: Mapping[str, Any]) -> str:
    steps = 255 * threat["eps"]
    whole = threat["norm"] == "linf" and abs(steps - round(steps)) < 1e-9
    return f"{steps:g}/255" if whole else f"{threat['eps']:g}"


def threat_title(threat: Mapping[str, Any]) -> str:
    return f"{NORM_TITLES[threat['norm']]} {radius(threat)}"


def short(reference: str) -> str:
    """A reference without the folders of its own machine."""
    return re.sub(r"(^|[:@])(\.*|~)/[^:@]*/", r"\1", reference.rstrip("/"))


def interval(bounds: tuple[float, float]) -> str:
    return f"{100 * bounds[0]:.1f} to {100 * bounds[1]:.1f}"


def duration(seconds: float) -> str:
    for length, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2g} s"


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB"


def calls(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def setup(spec: Mapping[str, Any], plan: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    stages = ", ".join(map(_stage, spec["defense"]["stages"]))
    yield "Defense", spec["defense"]["name"] + (stages and f": {stages}")
    yield "Classifier", spec["classifier"]["source"]
    yield "Data", f"{spec['data']['source']}, {spec['n']} images ({spec['subset']})"
    precision = spec["defense"]["precision"]
    if "sigmas" in spec:
        yield "Order", "noise on the input, then the stages, with one denoising call for diffusion"
        yield "Draws", f"{spec['selection_draws']} + {spec['draws']}, alpha {spec['alpha']:g}"
        yield "Device", f"{plan['device']}, {precision}"
        return
    yield "Threat", f"{spec['threat']['norm']}, eps {radius(spec['threat'])}"
    yield (
        "Device",
        f"{plan['device']}; gradients in {plan['attack_precision']}, verdict in {precision}",
    )


def _stage(stage: Mapping[str, Any]) -> str:
    shown = [f"{key}={stage[key]}" for key in ("scale", "t") if key in stage]
    model = stage.get("model")
    source = [model["source"]] if isinstance(model, dict) else []
    return f"{stage['name']} ({', '.join([stage['type'], *source, *shown])})"


def accuracy_rows(report: Report) -> Iterator[tuple[str, str, Accuracy]]:
    """Each row's kind, title and figures."""
    yield "clean", "Clean", report.clean
    yield "robust", "Robust", report.robust
    if len(report.attacks) > 1:
        yield from (("attack", attack.name, attack.robust) for attack in report.attacks)
    yield from (("extra", EXTRA_TITLES[name], result) for name, result in report.extra.items())
    if large := report.clean_large:
        yield "extra", f"Clean, {large.n} images", large


def asides(attack: AttackResult) -> Iterator[str]:
    if own := attack.own_verdict:
        yield (
            f"by its own verdict ({own.rule}): {own.share:.1%}; "
            f"an attack that does nothing scores {own.control:.1%}"
        )
    if hits := attack.on_target:
        yield f"{hits.rule}: {hits.share:.1%}; without the attack, {hits.control:.1%}"
    if any(attack.log.get("step_loss", [])):
        first_and_last = ((term, attack.log[term]) for term in ("loss", "step_loss"))
        yield ", ".join(
            f"{term} went from {log[0]:.3g} to {log[-1]:.3g}" for term, log in first_and_last
        )


def cautions(report: Record, done: int) -> Iterator[str]:
    if not report.finished:
        yield (
            f"This run is unfinished: the figures are of {done} of {report.spec['n']} images, "
            "and of the attacks shown. "
            "Repeat its command to go on."
        )
    for plan in report.later_plans:
        yield (
            f"The plan changed for some of the work: {plan['device']}, {plan['threads']} threads, "
            f"{plan['attack_precision']}, {plan['memory_bytes'] / 2**20:,.1f} MiB for graphs."
        )
