"""Runs asynctriton, its peers and plain C in turns on one Triton core, and prints the medians."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from chart import draw

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("PEERS", Path.home() / ".cache/asynctriton/peers"))
OURS, FUNCTIONS, OFFICIAL, GRPC, C = "asynctriton", "@model", "tritonserver", "gRPC", "C"


def figures(*command):
    environment = os.environ | {"PEERS": str(PEERS)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    if run.returncode:
        sys.exit(f"{command} failed:\n{run.stderr[-2000:]}")
    return json.loads(next(line for line in run.stdout.splitlines() if line.startswith("{")))


def as_a_peer(*command):
    return figures("bash", "-c", '. "$PEERS/env" && exec "$@"', "-", *command)


def one_round(group):
    results = {
        OURS: figures(sys.executable, HERE / "ours.py", group),
        OFFICIAL: as_a_peer("python", HERE / "peers.py", "official", group),
        GRPC: as_a_peer("python", HERE / "peers.py", "grpc", group),
    }
    if group == "python":
        return results | {FUNCTIONS: figures(sys.executable, HERE / "ours.py", "functions")}
    rates = as_a_peer(PEERS / "floor", PEERS / "native/models", PEERS / "native/backends")
    return results | {C: {workload: {"rate": rate} for workload, rate in rates.items()}}


def medians(rounds):
    """From workload, to contender, to figure."""
    return {
        workload: {
            name: {key: statistics.median(r[name][workload][key] for r in rounds) for key in found}
            for name, results in rounds[0].items()
            if (found := results.get(workload))
        }
        for workload in rounds[0][OURS]
    }


def report(table):
    print(f"{'':28}{'per second':>12}{'x best peer':>13}{'p50 ms':>9}{'p99 ms':>9}{'stall ms':>10}")
    for workload, contenders in table.items():
        best_peer = max(contenders[name]["rate"] for name in (OFFICIAL, GRPC))
        for name, found in contenders.items():
            times = "".join(f"{1e3 * found[k]:9.2f}" for k in ("p50", "p99", "stall") if k in found)
            rate = found["rate"]
            print(f"{workload:15}{name:13}{rate:12,.0f}{rate / best_peer:13.1f}{times}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["binding", "python"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to write an SVG of the rates")
    arguments = parser.parse_args()
    if not (PEERS / "env").exists():
        subprocess.run([HERE / "setup", PEERS], check=True)
    table = medians([one_round(arguments.group) for _ in range(arguments.rounds)])
    report(table)
    if arguments.chart:
        arguments.chart.write_text(draw(table, highlight=OURS))


if __name__ == "__main__":
    main()
