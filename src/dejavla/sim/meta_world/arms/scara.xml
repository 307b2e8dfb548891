<mujoco model="A SCARA arm">
  <compiler angle="radian"/>
  <statistic extent="2"/>
  <visual>
    <headlight ambient=".45 .43 .38" diffuse=".35 .35 .3" specular="0 0 0"/>
  </visual>
  <default>
    <geom type="box" contype="0" conaffinity="0" rgba=".6 .3 .8 1"/>
  </default>
  <asset>
    <material name="fingers" rgba="1 .9 .1 1"/>
    <material name="table" rgba=".42 .52 .47 1"/>
    <material name="rim" rgba=".25 .3 .28 1"/>
    <material name="floor" rgba=".75 .7 .6 1"/>
  </asset>
  <worldbody>
    <light directional="true" dir="-.5 .4 -1" diffuse=".5 .47 .4" specular="0 0 0"/>
    <include file="cameras.xml"/>
    <geom type="cylinder" fromto="-.45 .15 -.9 -.45 .15 .75" size=".05" rgba=".85 .85 .85 1"/>
    <body pos="-.45 .15 .78">
      <joint name="shoulder" axis="0 0 1" range="-2 2" user="4"/>
      <geom pos="0 .35 0" size=".05 .4 .03"/>
      <body pos="0 .7 -.06">
        <joint name="elbow" axis="0 0 1" range="-2.95 -.2" user="4"/>
        <geom pos="0 .33 0" size=".04 .37 .03"/>
        <body pos="0 .65 -.57">
          <joint name="lift" type="slide" axis="0 0 1" range="-.05 .5" user="1"/>
          <geom type="cylinder" fromto="0 0 0 0 0 .7" size=".013" rgba=".85 .85 .85 1"/>
          <site name="tip"/>
        </body>
      </body>
    </body>
    <body name="tool" mocap="true">
      <geom pos="0 0 .11" size=".022 .022 .045"/>
      <geom pos="0 0 .055" size=".016 .058 .012"/>
      <camera name="wrist" pos="-.1 -.16 .12" xyaxes=".85 -.53 0 .29 .47 .83" fovy="75"/>
    </body>
  </worldbody>
  <keyframe>
    <key name="home" qpos=".2 -2.1 .2"/>
  </keyframe>
</mujoco>
