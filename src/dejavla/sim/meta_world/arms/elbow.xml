<mujoco model="An elbow arm on a rail">
  <compiler angle="radian"/>
  <statistic extent="2"/>
  <visual>
    <headlight ambient=".5 .5 .5" diffuse=".25 .25 .25" specular="0 0 0"/>
  </visual>
  <default>
    <geom type="capsule" contype="0" conaffinity="0" rgba="1 .55 .05 1"/>
  </default>
  <asset>
    <material name="fingers" rgba=".1 .1 .1 1"/>
    <material name="table" rgba=".86 .88 .9 1"/>
    <material name="rim" rgba=".55 .6 .68 1"/>
    <material name="floor" rgba=".3 .34 .4 1"/>
  </asset>
  <worldbody>
    <light directional="true" dir=".3 .5 -1" diffuse=".4 .4 .42" specular="0 0 0"/>
    <include file="cameras.xml"/>
    <geom type="box" pos="0 .08 .02" size=".6 .04 .02" rgba=".25 .25 .28 1"/>
    <body pos="0 .08 .04">
      <joint name="rail" type="slide" axis="1 0 0" range="-.5 .5" user="1.2"/>
      <joint name="waist" axis="0 0 1" range="-1.5 1.5" user="4"/>
      <geom type="cylinder" fromto="0 0 0 0 0 .25" size=".06" rgba=".25 .25 .28 1"/>
      <body pos="0 0 .25">
        <joint name="shoulder" axis="1 0 0" range="-.3 1.9" user="4"/>
        <geom fromto="0 0 0 0 .55 0" size=".04"/>
        <body pos="0 .55 0">
          <joint name="elbow" axis="1 0 0" range="-2.8 -.3" user="6"/>
          <geom fromto="0 0 0 0 .55 0" size=".028"/>
          <site name="tip" pos="0 .55 0"/>
        </body>
      </body>
    </body>
    <body name="tool" mocap="true">
      <geom type="cylinder" fromto="0 0 .06 0 0 .15" size=".02" rgba=".25 .25 .28 1"/>
      <geom type="box" pos="0 0 .055" size=".016 .058 .012"/>
      <camera name="wrist" pos=".13 -.1 .14" xyaxes=".6 .8 0 -.52 .39 .76" fovy="85"/>
    </body>
  </worldbody>
  <keyframe>
    <key name="home" qpos="0 0 1.2 -2.1"/>
  </keyframe>
</mujoco>
