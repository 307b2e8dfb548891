<mujocoinclude>
  <camera name="left" pos="-.62 .2 .62" xyaxes=".66 -.75 0 .42 .37 .83" fovy="52"/>
  <camera name="front" pos="-.1 .02 .52" xyaxes="1 -.1 0 .05 .5 .86" fovy="48"/>
  <camera name="right" pos=".72 .48 .55" xyaxes=".28 .96 0 -.5 .15 .85" fovy="48"/>
  <!-- The Sawyer's, turned upright. -->
  <camera name="corner2" pos="1.3 -.2 1.1" euler="3.9 2.3 3.7416" fovy="60"/>
</mujocoinclude>
