"""Start time and change latency against the size of the cluster."""

from collections.abc import Sequence

from benchmark.measure import Row


def plot(rows: Sequence[Row], path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = {"start_s": "Start to first packet (s)", "change_median_ms": "Endpoint change to first packet (ms)"}
    for axes, (field, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for proxy in dict.fromkeys(row["proxy"] for row in rows):
            points = [(row["services"], row[field]) for row in rows if row["proxy"] == proxy and row.get(field)]
            style = {
                "color": "#0b6fa4" if "vipline" in proxy else "#c2571a",
                "linestyle": "-" if "nftables" in proxy else "--",
            }
            axes.loglog(
                [x for x, _ in points], [y for _, y in points], marker="o", label=proxy.replace(":", ", "), **style
            )
        axes.set(title=title, xlabel="Services, with 5 endpoints each")
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    figure.axes[0].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)
