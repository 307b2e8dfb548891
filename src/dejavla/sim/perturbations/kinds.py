"""Each kind of change, as drawn for one episode. The figures are those of strength 1."""

from collections.abc import Iterator

import mujoco
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dejavla.schema import Picture
from dejavla.sim.perturbations.wording import reworded
from dejavla.sim.suite import Table

_UP = np.array([0.0, 0.0, 1.0])


class Change:
    start_offset = np.zeros(3)  # Of the hand, in metres.

    def __init__(self, random: np.random.Generator, strength: float, table: Table) -> None:
        self.random, self.strength, self.table = random, strength, table
        self.draw()

    def draw(self) -> None:
        """Settle what holds for the whole episode."""

    def reword(self, instruction: str) -> str:
        return instruction

    def retouch(self, scene: mujoco.MjvScene, fixed_camera: bool) -> None:
        """Alter what is about to be drawn."""

    def degrade(self, picture: Picture, moment: np.random.Generator) -> Picture:
        """`moment` depends on the episode, the step and the camera alone."""
        return picture

    def swing(self, most: float) -> float:
        """Between half of `most` and all of it, either way, so that no episode goes unchanged."""
        return self.strength * most * self.random.uniform(0.5, 1) * self.random.choice((-1, 1))

    def direction(self) -> NDArray[np.float64]:
        vector = self.random.normal(size=3)
        return vector / np.linalg.norm(vector)


class Camera(Change):
    """Fixed cameras circle the table, move nearer or further, and aim aside. Those on the robot stay."""

    def draw(self) -> None:
        self._orbit = Rotation.from_rotvec(self.swing(20) * _UP, degrees=True)
        self._distance = np.exp(self.swing(0.2))
        self._aim = Rotation.from_rotvec(self.swing(4) * self.direction(), degrees=True)

    def retouch(self, scene: mujoco.MjvScene, fixed_camera: bool) -> None:
        centre = np.array([*self.table.centre, 0])
        for eye in scene.camera if fixed_camera else ():
            eye.pos = centre + self._distance * self._orbit.apply(eye.pos - centre)
            eye.forward, eye.up = (self._aim * self._orbit).apply([eye.forward, eye.up])


class Start(Change):
    """The hand starts elsewhere, and never lower, where it could be inside something."""

    def draw(self) -> None:
        x, y, z = self.swing(0.375 * self.table.reach) * self.direction()
        self.start_offset = np.array([x, y, abs(z)])


class Language(Change):
    def reword(self, instruction: str) -> str:
        return reworded(instruction, self.random, share=self.strength)


class Light(Change):
    """Every lamp changes its brightness, colour and direction."""

    def draw(self) -> None:
        self._gain = np.exp(self.swing(0.9) + self.swing(0.6) * self.direction())
        self._turn = Rotation.from_rotvec(self.swing(90) * self.direction(), degrees=True)

    def retouch(self, scene: mujoco.MjvScene, fixed_camera: bool) -> None:
        for light in scene.lights[: scene.nlight]:
            light.ambient, light.diffuse = self._gain * light.ambient, self._gain * light.diffuse
            light.dir = self._turn.apply(light.dir)


class Background(Change):
    """The table, the floor and other large fixtures take on a colour."""

    def draw(self) -> None:
        self._colour = self.random.random(3)

    def retouch(self, scene: mujoco.MjvScene, fixed_camera: bool) -> None:
        for geom in filter(_is_backdrop, _drawn(scene)):
            geom.rgba[:3] += min(0.6 * self.strength, 1) * (self._colour - geom.rgba[:3])


class Noise(Change):
    """One of four faults of a camera: defocus, motion blur, fog or grain."""

    def draw(self) -> None:
        self._fault = self.random.choice(("defocus", "motion", "fog", "grain"))
        self._amount = abs(self.swing(2))

    def degrade(self, picture: Picture, moment: np.random.Generator) -> Picture:
        values, blur = picture.astype(np.float32), self._amount * len(picture) / 100
        match self._fault:
            case "defocus":
                values = ndimage.gaussian_filter(values, (1.5 * blur, 1.5 * blur, 0))
            case "motion":
                values = ndimage.gaussian_filter(values, (0, 2.5 * blur, 0))
            case "fog":
                values += (1 - 0.7**self._amount) * (220 - values)
            case _:
                values += moment.normal(0, 25 * self._amount, values.shape)
        return values.round().clip(0, 255).astype(np.uint8)


class Layout(Change):
    """Things that belong to no task lie on free places of the table. They are seen, and never touched."""

    def draw(self) -> None:
        self._things: list[tuple] | None = None

    def retouch(self, scene: mujoco.MjvScene, fixed_camera: bool) -> None:
        if self._things is None:
            self._things = self._scatter(scene)
        for thing in self._things:
            mujoco.mjv_initGeom(scene.geoms[scene.ngeom], *thing)
            scene.ngeom += 1

    def _scatter(self, scene: mujoco.MjvScene) -> list[tuple]:
        """Arguments of `mjv_initGeom`."""
        reach, random = self.table.reach, self.random
        near_the_top = [it for it in _drawn(scene) if not _is_backdrop(it) and 0 <= it.pos[2] < reach / 3]
        taken = [(it.pos[:2], np.linalg.norm(it.size[:2])) for it in near_the_top]
        things: list[tuple] = []
        for place in self.table.centre + random.uniform(-0.8, 0.8, (200, 2)) * reach:
            size = random.uniform(0.04, 0.09, 3) * reach
            free = all(np.linalg.norm(place - at) > radius + 0.13 * reach for at, radius in taken)
            if free and len(things) < 12 * self.strength:
                shape = random.choice((mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_ELLIPSOID))
                turn = Rotation.from_rotvec(random.uniform(0, np.pi) * _UP).as_matrix().ravel()
                muted = [*random.uniform(0.3, 0.8, 3), 1]  # Never the pure colour of a marker or a cue.
                things.append((int(shape), size, np.array([*place, size[2]]), turn, muted))
                taken.append((place, np.linalg.norm(size[:2])))
        return things


def _drawn(scene: mujoco.MjvScene) -> Iterator[mujoco.MjvGeom]:
    return iter(scene.geoms[: scene.ngeom])


def _is_backdrop(geom: mujoco.MjvGeom) -> bool:
    large = geom.type == mujoco.mjtGeom.mjGEOM_PLANE or geom.size.max() > 0.3
    return large and geom.category == mujoco.mjtCatBit.mjCAT_STATIC
