import os
import subprocess
import sys
import textwrap

import mujoco
import numpy as np
import pytest

from dejavla import make_env
from dejavla.sim.rendering import render


def ball_above_the_middle(colour):
    model = mujoco.MjModel.from_xml_string(f"""
        <mujoco><worldbody>
          <camera name="front" pos="0 0 3"/>
          <geom type="sphere" size=".3" pos="0 .6 0" rgba="{colour} 1"/>
        </worldbody></mujoco>""")
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return model, data


def run_python(code, **variables):
    inherited = {name: value for name, value in os.environ.items() if "GL" not in name}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def test_many_models_and_sizes_take_turns_in_one_process():
    scenes = [ball_above_the_middle(colour) for colour in ["1 0 0", "0 1 0", "0 0 1"] * 2]
    for size in (32, 700, 16):
        for number, scene in enumerate(scenes):
            picture = render(*scene, "front", size)
            assert picture.shape == (size, size, 3)
            assert picture[size // 4, size // 2].argmax() == number % 3
            assert picture[size // 4, size // 2].any()
            assert not picture[size // 2 :].any()


def test_on_demand_a_camera_is_rendered_only_when_read_and_only_once(monkeypatch):
    env = make_env("metaworld-mt10/reach", image_size=32)
    eager, _ = env.reset(seed=0)
    rendered, picture = [], env.picture
    monkeypatch.setattr(env, "picture", lambda camera, size: rendered.append(camera) or picture(camera, size))
    env.render_on_demand = True

    observation, _ = env.reset(seed=0)
    assert rendered == []
    for _ in range(2):
        np.testing.assert_array_equal(observation["images"]["corner2"], eager["images"]["corner2"])
    env.step(np.zeros(4))
    assert rendered == ["corner2"]
    with pytest.raises(RuntimeError, match="moved on"):
        observation["images"]["behindGripper"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems always have OpenGL.")
@pytest.mark.parametrize("backend", ["egl", "osmesa"])
def test_a_missing_opengl_library_names_the_packages(backend):
    result = run_python(
        """
        import ctypes, dejavla

        def load_all_but_opengl(self, name, *args, load=ctypes.CDLL.__init__, **keywords):
            if "GL" in str(name) or "OSMesa" in str(name):
                raise OSError(f"{name}: cannot open shared object file")
            load(self, name, *args, **keywords)

        ctypes.CDLL.__init__ = load_all_but_opengl
        try:
            dejavla.make_env("metaworld-mt10/reach").reset()
        except dejavla.UserError as error:
            print(error)
        """,
        MUJOCO_GL=backend,
    )
    assert f"MUJOCO_GL={backend}" in result.stdout, result.stderr
    assert "apt install libegl1" in result.stdout


def test_it_renders_and_exits_quietly_though_mujoco_was_imported_first():
    result = run_python("""
        import mujoco, dejavla
        print(dejavla.make_env("metaworld-mt10/reach").reset()[0]["images"]["corner2"].std() > 10)
        """)
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_without_the_extra_it_imports_and_then_names_the_extra():
    result = run_python("""
        import sys
        sys.modules.update(mujoco=None, gymnasium=None, metaworld=None)
        import dejavla.sim.workers
        dejavla.sim.make_env("metaworld-mt10/reach")
        """)
    assert "UserError" in result.stderr
    assert "pip install '.[sim]'" in result.stderr
