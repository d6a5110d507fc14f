"""Draws some steps of a `trace_file`: a row for each stage, and a colour for each micro-batch.

scripts/run python scripts/tools/draw_trace.py trace.json trace.png --first 100 --steps 24
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()

    events = [event for event in json.loads(args.trace.read_text()) if event["ph"] == "X"]
    starts = sorted({event["ts"] for event in events})[args.first :][: args.steps]
    if not starts:
        parser.error("the trace has no such steps")
    tracks = sorted({(event["pid"], event["tid"]) for event in events})
    num_stages = tracks[-1][1]
    axes = (figure := Figure((9, 0.9 + 0.45 * len(tracks)), layout="constrained")).subplots()
    for event in (event for event in events if event["ts"] in starts):
        row, sizes = tracks.index((event["pid"], event["tid"])), event["args"]
        left, width = (event["ts"] - starts[0]) / 1e3, event["dur"] / 1e3
        colour = f"C{int(event['name'].split()[-1]) % num_stages}"
        for share, alpha in ((1, 0.2), (sizes["tokens"] / sizes["bucket"], 0.6)):
            axes.barh(row, width * share, left=left, color=colour, alpha=alpha, edgecolor="white")
        axes.text(left + width / 2, row, sizes["tokens"], ha="center", va="center", size=7)
    names = [f"replica {r - 1}, " * (tracks[-1][0] > 1) + f"stage {s - 1}" for r, s in tracks]
    axes.set_yticks(range(len(tracks)), names)
    axes.set_xlabel("ms; a box is a micro-batch with its tokens, and its pale end is padding")
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
