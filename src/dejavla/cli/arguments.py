"""Arguments that several commands take."""

from typing import Annotated

from tyro.conf import DisallowNone, FlagCreatePairsOff, Positional, arg

Switch = Annotated[bool, FlagCreatePairsOff]
Json = Annotated[Switch, arg(help="Print one JSON object, and nothing else, on standard output.")]
RunFolder = Annotated[
    Positional[str], arg(metavar="RUN", help="A run's folder: the --out of `dejavla train`.")
]
Device = Annotated[
    DisallowNone[str | None],
    arg(help="As in cpu or cuda:1.", help_behavior_hint="(default: a GPU if there is one)"),
]
Perturb = Annotated[
    DisallowNone[str | None],
    arg(
        metavar="KINDS",
        help="camera, robot, language, light, background, noise or layout; several, joined by commas; or "
        "mixed, for one in each episode. KIND=2 doubles its strength.",
        help_behavior_hint="",
    ),
]
Options = Annotated[
    dict[str, bool | int | float | str],
    arg(
        metavar="KEY VALUE [KEY VALUE ...]",
        help="Options of the environment, as in `control absolute` or `strict True`.",
        help_behavior_hint="",
    ),
]

DATA_HELP = "A LeRobot folder, HDF5 files, a zarr, plain videos, or a hub dataset id."
SUITE_HELP = (
    "metaworld-mt10, metaworld-mt50, elbow-mt10, scara-mt10, memory, or libero-spatial, -object, -goal, -10 "
    "or -90; SUITE/TASK for one task; or several, joined by commas."
)
