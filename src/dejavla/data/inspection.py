"""A dataset's summary, with whatever may spoil training on it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dejavla.data.dataset import Dataset, LostEpisodes
from dejavla.data.doctor import examine
from dejavla.data.doctor.findings import Finding
from dejavla.data.doctor.numbers import check_rests
from dejavla.data.editing import trimmed
from dejavla.data.opening import open_selected
from dejavla.data.selection import Selection, spans
from dejavla.errors import UserError


def inspect(
    source: str | Path, *, html: str | Path | None = None, thorough: bool = False, **selection: Any
) -> dict[str, Any]:
    """Describe a dataset in values that JSON can hold. `selection` holds the fields of `Selection`.

    `html` names a page to write, which plays episodes beside their actions. `thorough` decodes every
    picture, and not just a sample.
    """
    chosen = Selection.parse(selection)
    dataset, lost = _open_what_is_left(source, chosen.changed(trim_idle=False))
    diagnosis = examine(dataset, thorough=thorough)
    if chosen.trim_idle and not diagnosis.faults:
        diagnosis = examine(trimmed(dataset), thorough=thorough)
    episodes = list(diagnosis.readable)
    notes = [*diagnosis.notes, *check_rests(episodes, diagnosis.robot)]
    diagnosis = replace(diagnosis, faults=[*lost, *diagnosis.faults], notes=notes)
    faults = diagnosis.describe_faults()
    summary = {
        "format": dataset.format,
        "episodes": len(episodes),
        "frames": sum(map(len, episodes)),
        "fps": None if dataset.fps_assumed else dataset.fps,
        "cameras": list(dataset.cameras),
        "picture_sizes": {name: sorted(map(list, it)) for name, it in diagnosis.cameras.sizes.items()},
        "episodes_viewed": diagnosis.cameras.viewed,
        "state_dim": len(dataset.state_names),
        "action_dim": len(dataset.action_names),
        "actions": [asdict(action) for action in diagnosis.robot.actions],
        "instructions": list(dict.fromkeys(filter(None, (episode.instruction for episode in episodes)))),
        "problems": [*faults, *(note.text for note in notes)],
        "faults": faults,
    }
    if html is not None:
        from dejavla.data.page import write_page  # Only a page needs Jinja2.

        write_page(Path(html).expanduser(), diagnosis, summary)
    return summary


def _open_what_is_left(source: str | Path, selection: Selection) -> tuple[Dataset, list[Finding]]:
    """Where training would stop at lost files, go on, so that the user learns of every fault at once."""
    lost: list[Finding] = []
    while True:
        try:
            return open_selected(source, selection, [source]), lost
        except LostEpisodes as error:
            lost.append(Finding(str(error), error.episodes))
            skipped = (*selection.skip_episodes, *spans(error.episodes))
            selection = selection.changed(skip_episodes=skipped)
        except UserError as error:
            if lost:
                raise UserError(lost[0].text) from error
            raise
