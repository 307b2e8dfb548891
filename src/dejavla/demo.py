"""The whole job in one call: collect, train, evaluate and report, without memory and with it."""

from pathlib import Path

from dejavla.collecting import collect
from dejavla.console import say
from dejavla.evaluation import evaluate
from dejavla.policy import Run
from dejavla.training import train
from dejavla.training.folder import check_free

TASK = "memory/put_back"
METHODS = {"flow": "Without memory", "mapwam": "With memory"}
DEMONSTRATIONS = 50
MINUTES = 1.75  # For each method.
EPISODES = 40


def demo(out: str | Path, overwrite: bool = False) -> Path:
    """Write demonstrations and a run of each method into `out`, and return the report of that with memory."""
    runs = {method: Run(Path(out, method)) for method in METHODS}
    for run in runs.values():
        check_free(run, overwrite)
    say(
        f"1/3 A scripted expert shows {DEMONSTRATIONS} times how to move a puck from one of four mats, press "
        "a button and put the puck back. By then, nothing shows where it came from."
    )
    data = collect(TASK, Path(out, "data"), episodes=DEMONSTRATIONS, overwrite=overwrite)
    for method, run in runs.items():
        say(f"2/3 {METHODS[method]}: {method} learns for {MINUTES:g} minutes.")
        train(data, run.path, method=method, minutes=MINUTES, overwrite=overwrite)
    say(f"3/3 Both try the same {EPISODES} layouts, which they have not seen.")
    results = {method: evaluate(run.path, env=TASK, episodes=EPISODES) for method, run in runs.items()}
    for method, result in results.items():
        low, high = result["interval"]
        rate = (
            f"{result['success']:.0%} of {result['episodes']} episodes (95% interval {low:.0%} to {high:.0%})"
        )
        say(f"{METHODS[method]}: {rate}. Watch it in {runs[method].report}")
    return runs["mapwam"].report
