"""A report for a terminal and for a notebook."""

import textwrap
from html import escape

from ulpscope.analysis.compare.comparison import section
from ulpscope.analysis.diagnose.findings import Findings, LayerErrors
from ulpscope.analysis.tables import Table, aligned
from ulpscope.analysis.verdicts import beyond_fp32, severity
from ulpscope.text import number

LAYERS_NOTE = (
    "Errors are relative L2 errors against float64. Added is from identical inputs; inherited is "
    "the error already in the layer's inputs."
)
_MOST_ROWS = 24


def overview(report: Findings) -> str:
    return (
        f"The output differs from the CPU's by {number(report.gap)} (relative L2). Against "
        f"float64, the CPU is off by {number(report.cpu_error)} and the device by "
        f"{number(report.device_error)}."
    )


def cost(report: Findings) -> str | None:
    before, after = report.seconds, report.seconds_with_fix
    if not before or after is None:
        return None
    return (
        f"A forward pass took {before * 1e3:.3g} ms without the fix and {after * 1e3:.3g} ms with "
        f"it: {after / before:.2f} times as long."
    )


def layer_table(layers: tuple[LayerErrors, ...]) -> Table:
    header: Table = [("layer", "type", "added", "CPU added", "inherited", "verdict")]
    return header + [
        (x.label, x.kind, number(x.added), number(x.cpu_added), number(x.inherited), x.verdict)
        for x in layers
    ]


def trial_table(report: Findings) -> Table:
    rows: Table = [("change", "gap to the CPU", "result", "source")]
    for trial in report.trials:
        if trial.gap is None:
            rows.append((trial.label, "", f"not run: {trial.skipped}", ""))
        else:
            result = f"{trial.verdict}{', closes the gap' if trial.closes else ''}"
            rows.append((trial.label, number(trial.gap), result, trial.source or ""))
    return rows


def _notable(layers: tuple[LayerErrors, ...]) -> tuple[LayerErrors, ...]:
    """All of a small model's rows. Of a large one's, the gravest, in their order."""
    if len(layers) <= _MOST_ROWS:
        return layers
    flagged = [layer for layer in layers if beyond_fp32(layer.verdict)]
    ranked = sorted(flagged, key=lambda layer: -severity(layer.verdict))[:_MOST_ROWS]
    chosen = set(ranked or sorted(layers, key=lambda layer: -layer.added)[:5])
    return tuple(layer for layer in layers if layer in chosen)


def _heading(report: Findings) -> str:
    return f"{report.model}: CPU against {report.device} ({report.source})"


def check_lines(report: Findings) -> tuple[str, ...]:
    return tuple(f"{'OK' if each.passed else 'Warning'}: {each.text}" for each in report.checks)


def as_text(report: Findings) -> str:
    lines = [_heading(report), "", textwrap.fill(f"{report.verdict}: {report.summary}", 100)]
    lines.append(textwrap.fill(overview(report), 100))
    if report.fix:
        lines += ["", "Fix", textwrap.indent(report.fix, "  ")]
        if sentence := cost(report):
            lines.append(f"  # {sentence}")
    lines += section("Checks", check_lines(report))
    shown = _notable(report.layers)
    count = len(report.layers)
    part = f" ({len(shown)} of {count}; report.layers has all)" if len(shown) < count else ""
    lines += ["", f"Layers{part}", *aligned(layer_table(shown))]
    lines.append(textwrap.indent(textwrap.fill(LAYERS_NOTE, 98), "  "))
    if report.trials:
        lines += ["", "Settings", *aligned(trial_table(report))]
    return "\n".join(lines + section("Notes", report.notes))


def as_html(report: Findings) -> str:
    def tag(name: str, text: str) -> str:
        return f'<{name} style="text-align: left">{escape(text)}</{name}>'

    def table(rows: Table) -> str:
        cells = ("".join(tag("td" if i else "th", x) for x in row) for i, row in enumerate(rows))
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

    parts = [tag("h4", f"{report.verdict}: {report.summary}"), tag("p", _heading(report))]
    parts.append(tag("p", overview(report)))
    if report.fix:
        parts += [tag("pre", report.fix), tag("p", cost(report) or "")]
    items = "".join(tag("li", line) for line in (*check_lines(report), *report.notes))
    shown = _notable(report.layers)
    parts += [f"<ul>{items}</ul>", table(layer_table(shown)), tag("p", LAYERS_NOTE)]
    if len(shown) < len(report.layers):
        everything = table(layer_table(report.layers))
        parts.append(f"<details><summary>Every layer</summary>{everything}</details>")
    if report.trials:
        parts.append(table(trial_table(report)))
    return f"<div>{''.join(parts)}</div>"
