"""The README's picture of the benchmark."""

from matplotlib.figure import Figure

WIN, LOSS = "#d9622b", "#7b8794"
PANELS = {
    "": "The same Gymnasium environment on both sides",
    "tensor": "Treadle's tensor environment, against the peer's compiled one",
    "vector": "Gymnasium's vector environment, against the peer's compiled one",
}
TICKS = [0.5, 1, 2, 4, 8, 16, 32]


def draw(seconds, floors, path):
    """A bar for each workload and peer, from each side's seconds."""
    panels = {title: rows for kind, title in PANELS.items() if (rows := list(rows_of(kind, seconds, floors)))}
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(8, 0.25 * sum(heights) + 0.4 * len(heights) + 0.5), dpi=120, layout="constrained")
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False, sharex=True)[:, 0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        for place, (_, ratio, own) in enumerate(rows):
            axes.barh(place, ratio - 1, left=1, color=WIN if ratio >= 1 else LOSS)
            axes.annotate(
                f"{ratio:.{1 if ratio >= 2 else 2}f}", (max(ratio, 1), place), (4, -3), textcoords="offset points"
            )
            axes.text(1, place, own, transform=axes.get_yaxis_transform(), va="center", color=LOSS)
        axes.set(xscale="log", xlim=(0.4, 40), ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
        axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.tick_params(which="both", length=0)
        axes.spines[:].set_visible(False)
    grid[-1].set_xlabel("Treadle's speed over the peer's. On the right is its time, also in floors.")
    figure.savefig(path)


def rows_of(kind, seconds, floors):
    for workload, sides in seconds.items():
        name, _, own_kind = workload.partition("/")
        (_, own), *peers = sides.items()
        time = f"{own:.1f} s" + (f", {own / floors[name]:.1f} floors" if name in floors else "")
        for index, (peer, theirs) in enumerate(peers if own_kind == kind else ()):
            yield f"{name}, {peer}", theirs / own, "" if index else time
