"""Turns the JSON form of a run into a Markdown table and a chart."""

import itertools
import statistics

HEADER = ["Row", "crossgrad", "Against", "Its figure", "Ratio", "Spread", "Goal", "Met"]


def ratio(figure, baseline):
    """The median of the rounds' ratios, and their quartiles."""
    pairs = zip(figure["samples"], baseline["samples"], strict=True)
    ratios = [theirs / ours if baseline["peer"] else ours / theirs for ours, theirs in pairs]
    if len(ratios) == 1:
        return ratios * 3
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return median, low, high


def _amount(samples, unit):
    value = statistics.median(samples)
    if unit == "µs" and value >= 10_000:
        value, unit = value / 1000, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}".strip()


def _title(row, figure=None):
    title = row["name"].partition("/")[2].replace("-", " → ").replace("/", ", ")
    return f"{title}, {figure['detail']}" if figure and figure["detail"] else title


def _lines(row):
    if "error" in row:
        yield [_title(row), f"failed: {row['error']}", *[""] * (len(HEADER) - 2)]
    for figure in row.get("figures", ()):
        ours = [_title(row, figure), _amount(figure["samples"], figure["unit"])]
        for baseline in figure["baselines"]:
            median, low, high = ratio(figure, baseline)
            goal, peer = baseline["goal"], baseline["peer"]
            met = goal is not None and (median >= goal if peer else median <= goal)
            word = " faster" if peer else ""
            if peer and median < 1:
                median, low, high, word = 1 / median, 1 / high, 1 / low, " slower"
            yield [
                *ours,
                baseline["label"],
                _amount(baseline["samples"], figure["unit"]),
                f"{median:.2f}×{word}",
                f"{low:.2f} to {high:.2f}" if len(figure["samples"]) > 1 else "",
                "" if goal is None else f"{'≥' if peer else '≤'} {goal:g}",
                "" if goal is None else "yes" if met else "**no**",
            ]
            ours = ["", ""]


def _group(row):
    return row["name"].partition("/")[0]


def table(run):
    text = [", ".join(f"{name}: {value}" for name, value in run["machine"].items())]
    for group, rows in itertools.groupby(run["rows"], _group):
        lines = [HEADER, ["---"] * len(HEADER), *(line for row in rows for line in _lines(row))]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text += ["", f"### {group}", ""]
        text += [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    return "\n".join(text) + "\n"


def chart(run, path):
    """Saves a bar per small step that has a peer: how many times faster crossgrad is."""
    from matplotlib.figure import Figure

    bars = [
        (f"{_title(row)}  ({baseline['label']})", *ratio(figure, baseline))
        for row in run["rows"]
        if _group(row) in ("small", "compiled")
        for figure in row.get("figures", ())
        for baseline in figure["baselines"]
        if baseline["peer"]
    ]
    if not bars:
        raise SystemExit("The chart needs a small or compiled row that has a peer.")
    labels, medians, lows, highs = zip(*sorted(bars, key=lambda bar: bar[1]), strict=True)
    picture = Figure(figsize=(8, 1.2 + 0.32 * len(bars)), layout="constrained")
    axes = picture.subplots()
    axes.barh(labels, [median - 1 for median in medians], left=1, color="#3b7dd8")
    axes.hlines(labels, lows, highs, color="black", linewidth=1)
    for label, median, high in zip(labels, medians, highs, strict=True):
        axes.text(max(high, 1) * 1.05, label, f"{median:.1f}×", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*lows, 1) * 0.9, max(*highs, 1) * 1.6))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel(f"Small step: times faster than the peer\n{run['machine']['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=120)
