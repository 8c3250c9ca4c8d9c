"""Times this build against another, in alternating rounds, and prints a Markdown table.

Usage: compare.py FOLDER [ROW...], where FOLDER holds the other build's `crossgrad` package.
Each build runs the rows in a process of its own, and the two take turns.
"""

import argparse
import dataclasses
import importlib
import json
import os
import statistics
import subprocess
import sys

import harness
from harness import Settings

NOT_OURS = {"own", "peer", "empty", "torch", "pass", "bare"}
"""The sides in which crossgrad has no part."""


def serve(settings, *names):
    """Runs rows, and lets the parent choose when each side is timed."""
    channel, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)

    def say(message):
        print(json.dumps(message), file=channel, flush=True)

    def alternate(_, measures):
        # A label is a side, or a tuple that starts with one.
        parts = {label: label if isinstance(label, tuple) else (label,) for label in measures}
        ours = {
            ", ".join(map(str, words)): measures[label]
            for label, words in parts.items()
            if words[0] not in NOT_OURS
        }
        say([*ours])
        while label := json.loads(input()):
            say(ours[label]())
        return {label: [1.0] * 2 for label in measures}

    harness.alternate = alternate
    if any("drjit" in name for name in names):
        importlib.import_module("drjit")  # Before TensorFlow, as in the worker.
    rows = {row.name: row for row in importlib.import_module("worker").discover()}
    for name in names:
        rows[name].measure(Settings(**json.loads(settings)), *rows[name].arguments)
        say(None)


class Build:
    def __init__(self, settings, names, environment):
        command = [sys.executable, __file__, "--serve", json.dumps(dataclasses.asdict(settings))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*command, *names], env=environment, **pipes)

    def tell(self, message):
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def hear(self):
        return json.loads(self.process.stdout.readline() or sys.exit("A build has failed."))

    def time(self, label):
        self.tell(label)
        return self.hear()


def compare(name, label, builds, rounds):
    samples = [[], []]
    for number in range(rounds):
        for side in (number % 2, 1 - number % 2):
            samples[side].append(builds[side].time(label))
    ratios = [ours / other for ours, other in zip(*samples)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    times = " | ".join(f"{statistics.median(side):,.0f} µs" for side in samples)
    print(f"| {name}, {label} | {times} | {median:.2f} ({low:.2f}–{high:.2f}) |", flush=True)


def main():
    import run

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.03)
    options = parser.parse_args()
    settings, groups = Settings(options.device, 2, options.seconds), {}
    for row in run.select(options.rows, options.device):
        groups.setdefault((row.environment, row.packages), []).append(row)
    print("| Row | This build | The other | Ratio |\n| --- | --- | --- | --- |")
    for rows in groups.values():
        ours, names = run.environment_for(rows[0], options.device), [row.name for row in rows]
        other = ours | {"PYTHONPATH": os.pathsep.join([options.folder, ours["PYTHONPATH"]])}
        builds = [Build(settings, names, environment) for environment in (ours, other)]
        for name in names:
            while (labels := builds[0].hear(), builds[1].hear()) != (None, None):
                for label in labels:
                    compare(name, label, builds, options.rounds)
                for build in builds:
                    build.tell(None)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
