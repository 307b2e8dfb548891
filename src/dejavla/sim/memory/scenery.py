"""The MJCF of the table, the gripper and the props that tasks share.

Metres and radians. The table top is z = 0, x runs to the right of the scene picture and y away from its
camera. As in MuJoCo, sizes are half extents.
"""

from collections.abc import Iterable, Sequence

Colour = tuple[float, float, float]

RED: Colour = (0.95, 0.08, 0.08)
GREEN: Colour = (0.05, 0.8, 0.1)
BLUE: Colour = (0.1, 0.3, 1.0)
YELLOW: Colour = (1.0, 0.85, 0.0)
ORANGE: Colour = (1.0, 0.5, 0.0)
PURPLE: Colour = (0.7, 0.15, 0.85)
CYAN: Colour = (0.0, 0.8, 0.85)
WHITE: Colour = (1.0, 1.0, 1.0)
GREY: Colour = (0.6, 0.6, 0.62)
BLACK: Colour = (0.04, 0.04, 0.04)
PRIMARIES = {"red": RED, "green": GREEN, "blue": BLUE}

TABLE = (0.225, 0.175)
CUBE = 0.0175
PUCK = (0.02, CUBE)  # Radius and half height.
MAT_RADIUS = 0.033
FINGER = (0.004, 0.014, 0.03)
FINGER_TRAVEL = 0.04
BUTTON_TOP = 0.025
BUTTON_TRAVEL = 0.015
PART_MASS = 0.02
PHYSICS_STEP = 0.002

_GRIPPER_AXES = {"x": "1 0 0", "y": "0 1 0", "z": "0 0 1"}


def tag(kind: str, /, *children: str, **attributes: str | float | Iterable[float]) -> str:
    """One XML element. A trailing underscore is dropped from an attribute's name, as in `class_`."""

    def text(value: str | float | Iterable[float]) -> str:
        return str(value) if isinstance(value, str | int | float) else " ".join(map(str, value))

    pairs = " ".join(f'{key.rstrip("_")}="{text(value)}"' for key, value in attributes.items())
    return f"<{kind} {pairs}>{''.join(children)}</{kind}>"


def geom(
    size: Sequence[float],
    colour: Colour,
    pos: Sequence[float] = (0, 0, 0),
    *,
    contact: str = "solid",
    name: str = "",
) -> str:
    """A box from three sizes or an upright cylinder from two.

    `contact` says what it touches: `solid` everything, `shell` all but the table, `foot` (which is
    invisible) only the table, and `decal` nothing. One foot under many shells keeps contacts few.
    """
    shape = "box" if len(size) == 3 else "cylinder"
    return tag("geom", name=name, class_=contact, type=shape, size=size, pos=pos, rgba=(*colour, 1))


def decal(
    size: Sequence[float], colour: Colour, at: Sequence[float] = (0, 0), *, layer: int = 1, name: str = ""
) -> str:
    """A flat rectangle from two sizes or a disc from one. Higher layers cover lower ones."""
    return geom((*size, 0.0003 * layer), colour, (*at, 0), contact="decal", name=name)


def walls(inside: float, height: float, colour: Colour, *, centre: float = 0) -> list[str]:
    """Four walls round a square. `centre` is the z of their middle."""
    half = 0.002
    long, out = inside + 2 * half, inside + half
    return [
        geom(size, colour, pos, contact="shell")
        for side in (-out, out)
        for size, pos in (
            ((half, long, height), (side, 0, centre)),
            ((long, half, height), (0, side, centre)),
        )
    ]


def fixture(name: str, at: Sequence[float], *contents: str) -> str:
    """Something fixed to the table. Each episode shifts it a little."""
    return tag("body", *contents, name=name, pos=(*at, 0), user=1)


def part(name: str, *geoms: str, height: float = CUBE, radius: float = CUBE) -> str:
    """A loose object, whose origin rests at `height` above the table."""
    inertia = tag("inertial", pos=(0, 0, 0), mass=PART_MASS, diaginertia=[PART_MASS * radius**2 / 1.5] * 3)
    return tag("body", tag("freejoint", name=name), inertia, *geoms, name=name, pos=(0, 0, height))


def cube(name: str, colour: Colour) -> str:
    return part(name, geom([CUBE] * 3, colour, name=name))


def square_foot() -> str:
    """What round parts stand on. A cylinder that rests exactly upright on MuJoCo's plane sometimes jumps."""
    return geom([CUBE] * 3, BLACK, contact="foot")


def puck(name: str) -> str:
    return part(name, geom(PUCK, RED, contact="shell"), square_foot())


def mat(name: str, at: Sequence[float], colour: Colour = BLUE) -> str:
    return fixture(name, at, decal((MAT_RADIUS,), colour))


def button(name: str, at: Sequence[float], colour: Colour = YELLOW) -> str:
    spring = tag(
        "joint", name=name, class_="button", range=(0, BUTTON_TRAVEL), stiffness=200, damping=6, armature=0.03
    )
    cap = geom((0.025, 0.025, BUTTON_TOP / 2), colour, (0, 0, BUTTON_TOP / 2), contact="shell")
    return fixture(name, at, decal((0.031, 0.031), BLACK), tag("body", spring, cap, gravcomp=1))


def lamp(at: Sequence[float]) -> str:
    return fixture("lamp", at, decal((0.03,), WHITE), decal((0.026,), BLACK, layer=2, name="lamp"))


def verdict(works: bool | None) -> Colour:
    """The lamp's colour; it is dark while there is no verdict."""
    return {True: GREEN, False: RED, None: BLACK}[works]


def countdown(at: Sequence[float], length: float) -> str:
    """A bar that shrinks while the gripper is locked, so that the wait can be seen."""
    return fixture("countdown", at, decal((length / 2, 0.012), WHITE, name="countdown"))


def motor(joint: str, *, stiffness: float, force: float) -> str:
    """A servo that pulls the joint of the same name to a position."""
    return tag("position", name=joint, joint=joint, kp=stiffness, forcerange=(-force, force))


def _finger(name: str, side: int) -> str:
    slide = tag("joint", name=name, type="slide", axis=(side, 0, 0), damping=40, armature=0.05)
    pad = geom(FINGER, WHITE, (side * FINGER[0], 0, FINGER[2]), contact="finger")
    return tag("body", slide, pad, name=name, gravcomp=1)


def _gripper() -> str:
    """Its origin is midway between the fingertips. Its joints are critically damped and settle in a step."""
    slides = [
        tag("joint", name=name, type="slide", axis=axis, damping=42, armature=0.25)
        for name, axis in _GRIPPER_AXES.items()
    ]
    return tag(
        "body",
        *slides,
        tag("joint", name="yaw", axis=(0, 0, 1), damping=0.28, armature=0.002),
        geom((FINGER_TRAVEL + 2 * FINGER[0], 0.005, 0.004), GREY, (0, 0, 0.064), contact="shell"),
        # Set forward and tilted back, it sees the table under a held part.
        tag("camera", name="wrist", pos=(0, -0.06, 0.08), euler=(0.42, 0, 0), fovy=80),
        _finger("left_finger", -1),
        _finger("right_finger", 1),
        name="gripper",
        gravcomp=1,
    )


def world(bodies: Iterable[str], motors: Iterable[str]) -> str:
    """A whole model. The gripper's joints and motors come first: x, y, z, yaw and the two fingers."""
    return f"""
<mujoco>
  <compiler angle="radian"/>
  <size nuser_body="1" memory="2M"/>
  <option timestep="{PHYSICS_STEP}" tolerance="1e-6"/>
  <statistic extent="1" center="0 0 0"/>
  <visual>
    <quality numslices="16" numstacks="2" numquads="1"/>
    <map znear="0.005" zfar="3"/>
    <headlight ambient="0.5 0.5 0.5" diffuse="0 0 0" specular="0 0 0"/>
  </visual>
  <default>
    <geom density="500" solref="0.006 1" solimp="0.95 0.99 0.001" friction="0.6"/>
    <joint solreflimit="0.004 1"/>
    <default class="solid"><geom contype="3" conaffinity="1"/></default>
    <default class="shell"><geom contype="1" conaffinity="1"/></default>
    <default class="foot"><geom contype="2" conaffinity="0" group="3"/></default>
    <default class="decal"><geom contype="0" conaffinity="0"/></default>
    <default class="finger"><geom contype="1" conaffinity="1" condim="4" friction="1.2 0.01"/></default>
    <default class="button"><joint type="slide" axis="0 0 -1" group="1"/></default>
  </default>
  <worldbody>
    <light directional="true" dir="0.2 0.35 -1" specular="0 0 0" castshadow="false"/>
    <camera name="scene" pos="0 -0.375 0.66" euler="0.535 0 0" fovy="29.5"/>
    <geom name="table" type="plane" size="{TABLE[0]} {TABLE[1]} 1" contype="0" conaffinity="2"/>
    {_gripper()}
    {"".join(bodies)}
  </worldbody>
  <contact><exclude body1="left_finger" body2="right_finger"/></contact>
  <equality><joint joint1="left_finger" joint2="right_finger" solref="0.004 1"/></equality>
  <actuator>
    {"".join(motor(axis, stiffness=1500, force=18) for axis in _GRIPPER_AXES)}
    {motor("yaw", stiffness=10, force=1.2)}
    {motor("left_finger", stiffness=2000, force=8)}
    {motor("right_finger", stiffness=2000, force=8)}
    {"".join(motors)}
  </actuator>
</mujoco>"""
