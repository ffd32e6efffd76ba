"""Deriving the Report from a run's work units."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from robeval.attacks.problem import LOGGED
from robeval.cost import Cost
from robeval.evaluation import diagnostics
from robeval.evaluation.report import AttackResult, Controlled, Diagnostic, ImageResult, Report
from robeval.evaluation.statistics import Accuracy
from robeval.evaluation.verdict import combined, correct_shares
from robeval.runs.catalog import papers
from robeval.runs.manifest import Manifest
from robeval.runs.results import Results, Row, later_plans
from robeval.runs.rows import CLEAN_LARGE, attack_row, checks_file


def record(manifest: Manifest, rows: Sequence[Row], finished: bool) -> dict[str, Any]:
    """The fields that every kind of report has."""
    spec = manifest.spec
    return {
        "finished": finished,
        "spec": spec,
        "plan": manifest.plan.record(),
        "later_plans": later_plans(manifest, rows),
        "command": manifest.command,
        "papers": papers(spec["defense"]["name"], [a["name"] for a in spec.get("attacks", [])]),
    }


def summarise(results: Results) -> Report:
    store, manifest, labels = results.store, results.manifest, results.labels
    spec, clean = manifest.spec, Accuracy.of(results.clean.scores.predictions, labels)
    large = Row.read(
        store, CLEAN_LARGE, range(math.ceil((spec["clean_n"] or 0) / manifest.unit_size))
    )
    extras = {
        extra: [results.row(attack_row(k, extra)) for k in range(len(results.names))]
        for extra in spec["extra"]
    }
    checks = (
        Row({}, [store.read(checks_file(spec), [])[1]]) if store.has(checks_file(spec)) else None
    )
    optional = [row for rows in extras.values() for row in rows] + [large] * bool(spec["clean_n"])
    rows = [results.clean, *results.attacks, *filter(None, [*optional, checks])]
    attacks = [_attack_result(results, position) for position in range(len(results.names))]
    return Report(
        **record(
            manifest,
            rows,
            (len(results.ids), len(attacks)) == (spec["n"], len(spec["attacks"])) and all(optional),
        ),
        clean=clean,
        robust=Accuracy.of(results.combined().predictions, labels),
        clean_large=Accuracy.of(large.tensors["predictions"], large.tensors["labels"])
        if large
        else None,
        extra={name: _extra(results, name, own) for name, own in extras.items() if all(own)},
        random=manifest.findings.random,
        attacks=attacks,
        diagnostics=list(_diagnostics(results, clean, attacks, checks)),
        verdict_cost=sum((row.cost("verdict_cost") for row in rows if row is not checks), Cost()),
        diagnostics_cost=checks.cost() if checks else Cost(),
        images=_image_results(results),
    )


def _extra(results: Results, name: str, rows: Sequence[Row | None]) -> Accuracy:
    # Under known noise, each unit has already set the clean image against the attack's.
    candidates = filter(None, [results.clean if name == "8-bit" else None, *rows])
    return Accuracy.of(combined([row.scores for row in candidates]).predictions, results.labels)


def _attack_result(results: Results, position: int) -> AttackResult:
    row, name, labels = results.attacks[position], results.names[position], results.labels
    cost, steps = row.cost(), results.manifest.spec["attacks"][position]["steps"]
    sizes = [len(results.manifest.units[index]) for index in results.indices]
    # Format 1 stored no count: its attacks all took their stated steps.
    iterations = sum(f.get("iterations", steps * n) for f, n in zip(row.facts, sizes, strict=True))
    modes = {
        stage: dict.fromkeys(f["gradients"][stage] for f in row.facts)
        for stage in row.facts[0]["gradients"]
    }
    curves = _curves(row)
    own = row.tensors.get("own_verdict")
    return AttackResult(
        name=name,
        robust=Accuracy.of(results.alone(row).predictions, labels),
        knowledge=results.knowledge[name],
        gradients={stage: ", ".join(used) for stage, used in modes.items()},
        iterations=math.ceil(iterations / len(labels)),
        seconds=cost.seconds,
        seconds_per_iteration=cost.seconds / iterations if iterations else 0,
        cost=cost,
        stalled=sum(unit["stalled"] for unit in row.facts),
        outside_threat_model=sum(unit["outside_threat_model"] for unit in row.facts),
        log={term: _mean_curve(curve) for term, curve in curves.items()},
        own_verdict=None if own is None else _controlled(row.facts[0]["rule"], *own.T),
        on_target=_on_target(results, row),
    )


def _controlled(rule: str, attacked: Tensor, untouched: Tensor) -> Controlled:
    share, control = (float(part.double().mean().nan_to_num()) for part in (attacked, untouched))
    return Controlled(rule=rule, share=share, control=control)


def _on_target(results: Results, row: Row) -> Controlled | None:
    if (targets := row.tensors.get("targets")) is None:
        return None
    aimed = targets != results.labels
    hits = (correct_shares(r.scores.predictions, targets)[aimed] for r in (row, results.clean))
    return _controlled("verdict draws in the target class", *hits)


def _curves(row: Row) -> dict[str, Tensor]:
    """Each logged term: images x parts of the attack, with NaN where an image was left alone."""
    if (log := row.tensors.get("log")) is None or not log.any():
        return {}
    return dict(zip(LOGGED, (log[..., :-1] / log[..., -1:]).unbind(2), strict=True))


def _mean_curve(curves: Tensor) -> list[float]:
    """An image that was left alone keeps its last value."""
    last, means = torch.full_like(curves[:, 0], torch.nan), []
    for part in curves.T[~curves.isnan().all(0)]:
        last = last.where(part.isnan(), part)
        means.append(float(last.nanmean().nan_to_num()))
    return means


def _diagnostics(
    results: Results, clean: Accuracy, attacks: list[AttackResult], checks: Row | None
) -> Iterator[Diagnostic]:
    manifest, findings = results.manifest, results.manifest.findings
    yield from diagnostics.of_models(clean, manifest.classes, findings)
    stages = [stage["name"] for stage in manifest.spec["defense"]["stages"]]
    yield from diagnostics.of_attacks(attacks, stages, findings.masked)
    yield from diagnostics.step_loss(attacks, manifest.spec["attacks"][: len(attacks)])
    if findings.random and (adaptive := results.knowing("white-box")):
        yield diagnostics.averaging([a for a in manifest.spec["attacks"] if a["name"] in adaptive])
    white_box = correct_shares(results.combined("white-box").predictions, results.labels)
    logged = {name: _curves(row) for name, row in results.knowing("white-box").items()}
    yield diagnostics.convergence({n: c["margin"] for n, c in logged.items() if c}, white_box > 0)
    found = {
        name: diagnostics.not_run(name, "The run has not reached it.") for name in diagnostics.DEAR
    }
    found |= {
        c["name"]: Diagnostic(**c) for c in (checks.facts[0]["diagnostics"] if checks else [])
    }
    for kind, name in diagnostics.RIVALS.items():
        if logged and results.knowing(kind):
            rival = correct_shares(results.combined(kind).predictions, results.labels)
            draws = clean.draws if findings.random else None
            found[name] = diagnostics.rivalry(kind, white_box, rival, draws)
    yield from found.values()


def _image_results(results: Results) -> list[ImageResult]:
    names, files = [None, *results.names], results.manifest.files or {}
    scores = results.clean.scores, results.combined()
    shares = (correct_shares(own.predictions, results.labels) for own in scores)
    columns = (column.tolist() for column in (results.labels, *shares, results.choice))
    return [
        ImageResult(
            id=i, file=files.get(i), label=label, clean=clean, robust=robust, attack=names[k]
        )
        for i, label, clean, robust, k in zip(results.ids, *columns, strict=True)
    ]
