"""Draws images/masks.png from the first code block of masks.md."""

from pathlib import Path

from matplotlib.figure import Figure

docs, names = Path(__file__).parent, {}
exec((docs / "masks.md").read_text("utf-8").split("```python")[1].split("```")[0], names)
figure = Figure(figsize=(8, 4.4), layout="constrained")
for axes, (title, out) in zip(figure.subplots(2, 4).flat, names["pictures"].items(), strict=True):
    axes.imshow(out.squeeze() > 0, cmap="Blues", vmin=-0.1, vmax=1.2)
    axes.set_title(title, fontsize=8, family="monospace")
    axes.set_axis_off()
figure.savefig(docs / "images/masks.png", dpi=100)
