"""Reports and estimates in the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Table

from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import AttackResult, Report
from robeval.reports import wording
from robeval.runs.estimate import Estimate


def plain_console(file: TextIO | None = None) -> Console:
    """Names come from users, so nothing in them is markup."""
    return Console(file=file, markup=False, highlight=False, emoji=False)


def print_lines(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.print(line, soft_wrap=True)


def labelled(pairs: Iterable[tuple[str, object]]) -> Iterator[str]:
    return (f"{label:12}{text}" for label, text in pairs)


def print_table(
    console: Console, titles: Sequence[str], rows: Iterable[Sequence[str]], bold: str | None = None
) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column(titles[0], overflow="fold")
    for title in titles[1:]:
        table.add_column(title, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row, style="bold" if row[0] == bold else None)
    console.print("", table, "", sep="\n")


def forecast(
    estimates: Sequence[Estimate], workers: int, on_cpu: bool
) -> Iterator[tuple[str, str]]:
    for position, estimate in enumerate(estimates):
        part, calls = estimate.part, estimate.calls
        counts = [
            f"{stage} {count:,.0f}"
            + (f" + {back:,.0f} backward" if (back := calls.backward.get(stage)) else "")
            for stage, count in calls.forward.items()
        ]
        text = ("at most " if part.length == "at most" else "") + (", ".join(counts) or "none")
        if part.length == "unknown":
            text = f"as many as it chooses; each gradient of all images takes {text}"
        yield "" if position else "Calls", f"{part.name}: {text}"
    lengths = {estimate.part.length for estimate in estimates}
    bound = "at least" if "unknown" in lengths else "at most" if "at most" in lengths else "about"
    seconds = sum(estimate.seconds for estimate in estimates) / workers
    memory = max(estimate.memory_bytes for estimate in estimates)
    each = f" for each of {workers} processes" if workers > 1 else ""
    each += "; on this machine's CPU, not the cluster's devices" if on_cpu else ""
    yield (
        "Estimate",
        f"{bound} {wording.duration(seconds)}; about {wording.size(memory)} of memory{each}",
    )


def show(report: Report | CertifiedReport, console: Console) -> None:
    if isinstance(report, CertifiedReport):
        _show_certified(report, console)
        return
    rows = (
        [
            "  " * (kind == "attack") + title,
            f"{result.accuracy:.1%}",
            wording.interval(result.interval),
            *(
                f"{share:.1%}"
                for share in (result.majority, result.any_of_n)
                if result.draws == report.clean.draws
            ),
        ]
        for kind, title, result in wording.accuracy_rows(report)
    )
    titles = ("", "Accuracy", "95% interval", "Majority", f"Any of {report.clean.draws}")
    print_table(console, titles, rows, bold="Robust")
    print_lines(console, _notes(report))


def _notes(report: Report) -> Iterator[str]:
    for attack in report.attacks:
        yield from _cost(attack, report.clean.n)
    yield f"Selection and verdict: {report.verdict_cost.seconds:.1f} s"
    checks = report.diagnostics
    yield from (f"FAILED {check.name}: {check.detail}" for check in checks if check.passed is False)
    skipped = ", ".join(check.name for check in checks if check.passed is None)
    passed, ran = (sum(c.passed in kinds for c in checks) for kinds in ([True], [True, False]))
    yield f"Diagnostics: {passed} of {ran} passed" + (skipped and f"; not run: {skipped}")
    yield from wording.cautions(report, report.clean.n)


def _cost(attack: AttackResult, n: int) -> Iterator[str]:
    yield (
        f"{attack.name}: {attack.seconds:.1f} s for {attack.iterations} iterations, "
        f"{attack.seconds_per_iteration:.3g} s per iteration per image"
        + (
            f", {wording.size(attack.cost.peak_memory_bytes)} at the peak"
            if attack.iterations
            else ""
        )
    )
    for stage, calls in attack.cost.forward_calls.items():
        forward, backward = (
            wording.calls(c / n) for c in (calls, attack.cost.backward_calls.get(stage, 0))
        )
        yield f"  {stage}: {forward} calls forward and {backward} backward per image"
    if attack.gradients:
        yield "  gradients: " + ", ".join(f"{k} {mode}" for k, mode in attack.gradients.items())
    yield from (f"  {aside}" for aside in wording.asides(attack))


def _show_certified(report: CertifiedReport, console: Console) -> None:
    columns = [*(curve.accuracy for curve in report.curves), report.envelope]
    rows = [
        [f"{r:g}", *(f"{column[k]:.1%}" for column in columns)] for k, r in enumerate(report.radii)
    ]
    rows.append(["Abstained", *(f"{curve.abstained:.1%}" for curve in report.curves)])
    rows.append(["Largest possible", *(f"{curve.largest_radius:.3f}" for curve in report.curves)])
    if report.curves[0].timestep is not None:
        rows.append(["Timestep", *(str(curve.timestep) for curve in report.curves)])
    titles = ["L2 radius", *(f"sigma {curve.sigma:g}" for curve in report.curves), "Envelope"]
    print_table(console, titles, rows)
    print_lines(console, wording.cautions(report, len(report.curves[0].images)))
