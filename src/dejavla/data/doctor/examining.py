"""Running every check on a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dejavla.console import say
from dejavla.data.dataset import Dataset
from dejavla.data.doctor.cameras import CameraReport, check_cameras
from dejavla.data.doctor.findings import Finding
from dejavla.data.doctor.numbers import check_dimensions
from dejavla.data.kinds import infer_robot
from dejavla.data.selection import skipping
from dejavla.errors import UserError
from dejavla.schema import Robot

MAX_FAULTS_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    readable: Dataset  # The episodes whose rows can be read.
    robot: Robot
    faults: Sequence[Finding]  # These stop training.
    notes: Sequence[Finding]
    cameras: CameraReport

    def describe_faults(self, dataset_name: str = "") -> list[str]:
        """The first few, and the one flag that leaves all the spoilt episodes out."""
        texts = [fault.text for fault in self.faults]
        if (unlisted := len(texts) - MAX_FAULTS_LISTED) > 0:
            texts[MAX_FAULTS_LISTED:] = [f"There are {unlisted:,} more faults."]
        spoilt = {index for fault in self.faults for index in fault.episodes}
        remedy = skipping(spoilt, dataset_name)
        if spoilt and not texts[-1].endswith(remedy) and not spoilt >= set(self.readable.indices):
            texts.append(f"To leave out every episode with a fault: {remedy}")
        return texts


def examine(dataset: Dataset, *, thorough: bool = False) -> Diagnosis:
    """Read every row and every video's index, and decode a sample of pictures, or all if `thorough`."""
    faults, loaders = [Finding(text) for text in dataset.layout_faults], {}
    for index, load in zip(dataset.indices, dataset.loaders, strict=True):
        try:
            load()
            loaders[index] = load
        except UserError as error:
            faults.append(Finding(str(error), [index]))
    if not loaders:
        raise UserError(
            f"No episode of {dataset.source} can be read. {faults[len(dataset.layout_faults)].text}"
        )
    readable = replace(dataset, indices=list(loaders), loaders=list(loaders.values()), layout_faults=())
    episodes, robot = list(readable), infer_robot(readable)
    cameras = check_cameras(episodes, dataset.cameras, dataset.fps, thorough)
    notes = [*map(Finding, readable.problems), *cameras.notes, *check_dimensions(episodes, robot)]
    return Diagnosis(
        readable=readable, robot=robot, faults=[*faults, *cameras.faults], notes=notes, cameras=cameras
    )


def require_sound(dataset: Dataset, *, among_others: bool = False) -> Robot:
    """Tell the user what is odd, refuse what would spoil the work, and return the dataset's robot."""
    diagnosis = examine(dataset)
    for note in diagnosis.notes:
        say(f"Note on {dataset.source}: {note.text}")
    if faults := diagnosis.describe_faults(Path(dataset.source).name if among_others else ""):
        raise UserError("\n".join([f"{dataset.source} cannot be used as it is.", *faults]))
    return diagnosis.robot
