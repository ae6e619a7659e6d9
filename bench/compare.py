"""Times a training round through gradpool, its peers and its floors, which take turns."""

import argparse
import fnmatch
import sys
from pathlib import Path

from rounds import chart
from rounds.contenders import CONTENDERS, Arena
from rounds.job import SPARSE, job_of, positive
from rounds.processes import BenchmarkError, isolate
from rounds.report import figure, machine
from rounds.results import Case, Results, print_results


def size(text: str) -> str:
    job_of(text, workers=1)
    return text


def contenders(pattern: str) -> list[str]:
    if names := fnmatch.filter(CONTENDERS, pattern):
        return names
    raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(CONTENDERS)}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench rounds", description=__doc__)
    add = parser.add_argument
    sizes = ["4KiB", "1MiB", "100MB", SPARSE]
    add("--sizes", nargs="+", type=size, default=sizes, help=f"by default {' '.join(sizes)}")
    add("--workers", nargs="+", type=positive, default=[2, 4], help="by default 2 4")
    add(
        "--contenders",
        nargs="+",
        type=contenders,
        default=[list(CONTENDERS)],
        help=f"patterns such as '*-grpc'; by default all of {', '.join(CONTENDERS)}",
    )
    add("--runs", type=positive, default=3, help="of each contender; by default 3")
    add("--seconds", type=float, default=0.5, help="of timed rounds in a run; by default 0.5")
    add("--save", type=Path, metavar="JSON", help="write each run's time")
    add("--load", type=Path, metavar="JSON", help="report saved times, and measure nothing")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--chart", type=Path, metavar="SVG", help="draw the medians")
    return parser.parse_args()


def measure(arena: Arena, case: Case, options: argparse.Namespace) -> None:
    job = job_of(case.size, case.workers)
    chosen = {name for names in options.contenders for name in names}
    names = [name for name in CONTENDERS if name in chosen and CONTENDERS[name].takes(job)]
    for _ in range(options.runs):
        print(f"{case.size}, {case.workers} workers:", end="", file=sys.stderr, flush=True)
        for name in names:
            time = arena.measure(name, job, options.seconds)
            case.times.setdefault(name, []).append(time)
            print(f" {name} {figure(time)}", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)


def compare(options: argparse.Namespace) -> Results:
    isolate()
    results = Results(machine())
    for workers in options.workers:
        with Arena(workers) as arena:
            for size in options.sizes:
                results.cases.append(Case(size, workers))
                measure(arena, results.cases[-1], options)
                if options.save:
                    results.save(options.save)
    return results


def main() -> None:
    options = parse_options()
    results = Results.load(options.load) if options.load else compare(options)
    print_results(results, options.markdown)
    if options.chart:
        options.chart.write_text(chart.draw(results))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"\nThe benchmark failed. {error}")
