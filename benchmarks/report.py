"""Results as Markdown tables and a chart."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.tables import Row
from benchmarks.timing import Result

Results = Sequence[tuple[Row, Result]]
HEADER = (
    "| Work | Shape | Ours | Fastest peer | Ratio | Target | Rate |\n|---|---|--:|---|--:|--:|---|"
)


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.1f} us"
        if seconds < 1e-4
        else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"
    )


def _rate(row: Row, result: Result, limits: Mapping[str, float]) -> str:
    if result.seconds < 1e-4 or not result.flops:
        return ""
    amount, unit, limit = result.flops, "GFLOP/s", limits.get(row.case.dtype)
    if result.bytes_read:
        amount, unit, limit = result.bytes_read, "GB/s", limits.get("memory")
    rate = amount / result.seconds
    return f"{rate / 1e9:,.0f} {unit}" + (f", {rate / limit:.0%}" if limit else "")


def line(row: Row, result: Result, limits: Mapping[str, float]) -> str:
    peer = f"{result.best_peer} {duration(result.peers[result.best_peer])}"
    others = [
        f"{seconds / result.seconds:.2f}x {name}" for name, seconds in result.unranked.items()
    ]
    cells = (
        *(
            row.work,
            row.case,
            duration(result.seconds) + (f", error {result.error:.1e}" if result.error else ""),
            peer + (f" ({'; '.join(others)})" if others else ""),
        ),
        f"{result.ratio:.2f}x",
        f"{row.target}x" + (" **short**" if result.ratio < row.target else ""),
        _rate(row, result, limits),
    )
    return f"| {' | '.join(map(str, cells))} |"


def summary(results: Results) -> str:
    mean = statistics.geometric_mean(result.ratio for _, result in results)
    short = sum(result.ratio < row.target for row, result in results)
    return (
        f"Geometric mean of {len(results)} cases: **{mean:.2f}x**. Short of their target: {short}."
    )


def standing(results: Results, common: tuple[str, ...]) -> str:
    """How many cases are lost, and the mean against the `common` peers alone."""
    lost = sum(result.ratio < 1 for _, result in results)
    mean = statistics.geometric_mean(result.against(common).ratio for _, result in results)
    return f"Slower than a peer: {lost}. Against {' and '.join(common)} alone: **{mean:.2f}x**."


def table(results: Results, limits: Mapping[str, float]) -> str:
    return "\n".join([HEADER, *(line(row, result, limits) for row, result in results)])


def replace_section(page: Path, name: str, text: str) -> None:
    """Rewrite what stands between `<!-- name -->` and `<!-- end -->`."""
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    content, count = pattern.subn(
        lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text("utf-8")
    )
    if count != 1:
        raise ValueError(f"{page} needs one section marked <!-- {name} -->")
    page.write_text(content, "utf-8")


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.24 * len(results) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(results))
    ratios = [result.ratio for _, result in results]
    colours = ["#2b6cb0" if result.ratio >= row.target else "#dd6b20" for row, result in results]
    bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.plot([row.target for row, _ in results], places, "k|", label="target")
    axes.set_yticks(places, [f"{row.work} ({row.case})" for row, _ in results], fontsize=8)
    axes.set(
        xscale="log",
        ylim=(len(results) - 0.5, -0.5),
        xlabel="speed, as a multiple of the fastest peer's",
    )
    axes.set_xticks([1, 2, 4, 8, 16], ["1x", "2x", "4x", "8x", "16x"])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)
