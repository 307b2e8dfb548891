"""The whole job in one call: collect, train, evaluate and report."""

from pathlib import Path

from dejavla.collecting import collect
from dejavla.console import say
from dejavla.evaluation import evaluate
from dejavla.policy import Run
from dejavla.training import train
from dejavla.training.folder import check_free

TASKS = ",".join(f"metaworld-mt10/{task}" for task in ("drawer-open", "push", "peg-insert-side"))
DEMONSTRATIONS = 40
MINUTES = 3.0
EPISODES = 20


def demo(out: str | Path, overwrite: bool = False) -> Path:
    """Write demonstrations to `out/data` and a run to `out/run`, and return the path of its report."""
    run = Run(Path(out, "run"))
    check_free(run, overwrite)
    say(f"1/3 Scripted experts record {DEMONSTRATIONS} demonstrations of each of three tasks.")
    data = collect(TASKS, Path(out, "data"), episodes=DEMONSTRATIONS, overwrite=overwrite)
    say("2/3 UniMPA learns them from pictures.")
    train(data, run.path, method="unimpa", minutes=MINUTES, overwrite=overwrite)
    say(f"3/3 It tries {EPISODES} layouts of each task that it has not seen.")
    result = evaluate(run.path, env=TASKS, episodes=EPISODES)
    low, high = result["interval"]
    rate = f"{result['success']:.0%} of {result['episodes']} episodes"
    say(f"Success: {rate} (95% interval {low:.0%} to {high:.0%}).")
    say(f"Open {run.report} to watch it at work.")
    return run.report
