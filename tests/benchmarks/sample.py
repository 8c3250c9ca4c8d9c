"""Shows where a step's time goes, as a share of py-spy's samples for each line.

A sample belongs to the innermost line of crossgrad or of the benchmark. So a line's share includes
the framework code and the Rust runtime that it calls, up to the next such line.
"""

import argparse
import collections
import linecache
import os
import pathlib
import re
import subprocess
import tempfile

import crossgrad
from rows.leaves import MANY, with_leaves
from workloads import Direction, model, small

WORKLOADS = {"small": small, "model": model, "leaves": with_leaves(MANY)}
OURS = (str(pathlib.Path(crossgrad.__file__).parent), str(pathlib.Path(__file__).resolve().parent))
SMALLEST_SHARE = 0.01


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directions", nargs="+", help="such as torch-drjit or jax.jit-torch")
    add("--workload", choices=WORKLOADS, default="small")
    add("--forward", action="store_true", help="take a forward-mode step of the small workload")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--seconds", default="8")
    return parser.parse_args()


def stacks_of(run, seconds):
    """Pairs of a stack, innermost line first, and its number of samples."""
    for _ in range(20):
        run()
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "stacks")
        # With --nonblocking, short frames are gone before they are read.
        options = ["--rate", "500", "--full-filenames", "--format", "raw"]
        command = ["py-spy", "record", *options, "-d", seconds, "-o", file, "-p", str(os.getpid())]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
            while spy.poll() is None:
                run()
        for row in file.read_text().splitlines():
            stack, count = row.rsplit(" ", 1)
            yield re.findall(r"\(([^();]*):(\d+)\)", stack)[::-1], int(count)


def report(stacks):
    lines = collections.Counter()
    for stack, count in stacks:
        line = next((line for line in stack if line[0].startswith(OURS)), None)
        if line is not None and line[0] != __file__:
            lines[line] += count
    shown = {line: n for line, n in lines.most_common() if n >= SMALLEST_SHARE * lines.total()}
    for (file, number), count in shown.items():
        place = f"{'/'.join(pathlib.Path(file).parts[-2:])}:{number}"
        text = linecache.getline(file, int(number)).strip()
        print(f"{count / lines.total():6.1%}  {place:28} {text[:60]}")
    print(f"{1 - sum(shown.values()) / lines.total():6.1%}  {len(lines) - len(shown)} other lines")


def main():
    options = parse_arguments()
    for name in options.directions:
        direction = Direction(*name.split("-"), WORKLOADS[options.workload], options.device)
        fn, work = direction.wrapped(), direction.work
        if options.forward:
            step = direction.source.forward_step(fn, *work.inputs, work.cotangent)
        else:
            step = direction.reverse_step(fn)
        if name.startswith("torch"):
            # A caller that waits for torch's GPU thread would take most of the samples.
            direction.source.torch.autograd.set_multithreading_enabled(False)
        print(f"\n{name}")
        report(stacks_of(step.run, options.seconds))


if __name__ == "__main__":
    main()
