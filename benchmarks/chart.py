"""The README's picture of the benchmark."""

from matplotlib.figure import Figure

OWN, PEER = "#d9622b", "#9aa5b1"


def draw(seconds, path):
    """A panel for each workload, from each side's seconds."""
    bars = [len(sides) for sides in seconds.values()]
    figure = Figure(figsize=(7, 0.27 * sum(bars) + 0.35 * len(bars)), dpi=120, layout="constrained")
    panels = figure.subplots(len(bars), height_ratios=bars, squeeze=False)[:, 0]
    for axes, (workload, sides) in zip(panels, seconds.items(), strict=True):
        own, *others = sides.values()
        drawn = axes.barh(list(sides), list(sides.values()), color=[OWN, *[PEER] * len(others)])
        axes.bar_label(
            drawn, [f"{own:.1f} s", *(f"{each:.0f} s, {each / own:.1f} times" for each in others)], padding=4
        )
        axes.set_title(workload, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, max(sides.values()) * 1.3), ylim=(len(sides) - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
    figure.savefig(path)
