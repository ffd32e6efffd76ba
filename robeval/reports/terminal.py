"""A Report in the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from robeval.evaluation.report import AttackResult, Report
from robeval.evaluation.statistics import Accuracy


def plain_console() -> Console:
    """Names come from users, so nothing in them is markup."""
    return Console(markup=False, highlight=False, emoji=False)


def describe(spec: Mapping[str, Any], plan: Mapping[str, Any]) -> Iterator[str]:
    stages = ", ".join(map(_stage, spec["defense"]["stages"]))
    threat = spec["threat"]
    in_255ths = threat["norm"] == "linf" and abs(255 * threat["eps"] % 1) < 1e-9
    eps = f"{255 * threat['eps']:g}/255" if in_255ths else f"{threat['eps']:g}"
    yield f"Defense     {spec['defense']['name']}" + (stages and f": {stages}")
    yield f"Classifier  {spec['classifier']['source']}"
    yield f"Data        {spec['data']['source']}, {spec['n']} images ({spec['subset']})"
    yield f"Threat      {threat['norm']}, eps {eps}"
    yield (
        f"Device      {plan['device']}; gradients in {plan['attack_precision']}, "
        f"verdict in {spec['defense']['precision']}"
    )


def _stage(stage: Mapping[str, Any]) -> str:
    shown = [f"{key}={stage[key]}" for key in ("scale", "t") if key in stage]
    model = stage.get("model")
    source = [model["source"]] if isinstance(model, dict) else []
    return f"{stage['name']} ({', '.join([stage['type'], *source, *shown])})"


def show(report: Report, console: Console) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("", overflow="fold")
    for title in ("Accuracy", "95% interval", "Majority", f"Any of {report.clean.draws}"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_row("Clean", *_cells(report.clean))
    table.add_row("Robust", *_cells(report.robust), style="bold")
    if len(report.attacks) > 1:
        for attack in report.attacks:
            table.add_row(f"  {attack.name}", *_cells(attack.robust))
    if large := report.clean_large:
        table.add_row(f"Clean, {large.n} images", *_cells(large)[:2])
    console.print("", table, "", sep="\n")
    for line in _notes(report):
        console.print(line, soft_wrap=True)


def _cells(result: Accuracy) -> list[str]:
    low, high = result.interval
    return [
        f"{result.accuracy:.1%}",
        f"{100 * low:.1f} to {100 * high:.1f}",
        f"{result.majority:.1%}",
        f"{result.any_of_n:.1%}",
    ]


def _notes(report: Report) -> Iterator[str]:
    for attack in report.attacks:
        yield from _cost(attack, report.clean.n)
    yield f"Selection and verdict: {report.verdict_cost.seconds:.1f} s"
    for check in report.diagnostics:
        if check.passed is False:
            yield f"FAILED {check.name}: {check.detail}"
    passed = sum(check.passed is True for check in report.diagnostics)
    yield f"Diagnostics: {passed} of {len(report.diagnostics)} passed"


def _cost(attack: AttackResult, n: int) -> Iterator[str]:
    yield (
        f"{attack.name}: {attack.seconds:.1f} s for {attack.iterations} iterations, "
        f"{attack.seconds_per_iteration:.3g} s per iteration per image"
    )
    for stage, calls in attack.cost.forward_calls.items():
        backward = attack.cost.backward_calls.get(stage, 0)
        yield f"  {stage}: {calls / n:g} calls forward and {backward / n:g} backward per image"
    if attack.gradients:
        yield "  gradients: " + ", ".join(f"{k} {mode}" for k, mode in attack.gradients.items())
