<?xml version="1.0"?>
<!-- A desktop SCARA with a paddle. At q = 0 the tip is 0.5 m ahead and 0.1 m above the table. -->
<robot name="scara">
  <material name="blue"><color rgba="0.15 0.35 0.75 1"/></material>
  <material name="grey"><color rgba="0.35 0.35 0.35 1"/></material>

  <link name="column">
    <inertial><origin xyz="0 0 0.12"/><mass value="4"/><inertia ixx="0.02" iyy="0.02" izz="0.004" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.12"/><geometry><box size="0.08 0.08 0.24"/></geometry><material name="grey"/></visual>
    <collision><origin xyz="0 0 0.12"/><geometry><box size="0.08 0.08 0.24"/></geometry></collision>
  </link>
  <link name="upper_arm">
    <inertial><origin xyz="0.125 0 0"/><mass value="1.5"/><inertia ixx="0.0007" iyy="0.012" izz="0.012" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.125 0 0"/><geometry><box size="0.31 0.06 0.04"/></geometry><material name="blue"/></visual>
  </link>
  <link name="forearm">
    <inertial><origin xyz="0.125 0 0"/><mass value="1"/><inertia ixx="0.0004" iyy="0.008" izz="0.008" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.125 0 0"/><geometry><box size="0.3 0.05 0.04"/></geometry><material name="blue"/></visual>
  </link>
  <link name="quill">
    <inertial><mass value="0.3"/><inertia ixx="0.003" iyy="0.003" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><geometry><box size="0.016 0.016 0.36"/></geometry><material name="grey"/></visual>
  </link>
  <link name="paddle">
    <inertial><mass value="0.2"/><inertia ixx="0.0002" iyy="0.0001" izz="0.0002" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><geometry><box size="0.01 0.08 0.04"/></geometry><material name="blue"/></visual>
    <collision><geometry><box size="0.01 0.08 0.04"/></geometry></collision>
  </link>

  <joint name="shoulder" type="revolute">
    <parent link="column"/><child link="upper_arm"/><origin xyz="0 0 0.26"/><axis xyz="0 0 1"/>
    <limit lower="-2.4" upper="2.4" effort="50" velocity="4"/>
  </joint>
  <joint name="elbow" type="revolute">
    <parent link="upper_arm"/><child link="forearm"/><origin xyz="0.25 0 0.04"/><axis xyz="0 0 1"/>
    <limit lower="0" upper="2.6" effort="50" velocity="4"/>
  </joint>
  <joint name="lift" type="prismatic">
    <parent link="forearm"/><child link="quill"/><origin xyz="0.25 0 0"/><axis xyz="0 0 1"/>
    <limit lower="-0.078" upper="0.05" effort="50" velocity="1"/>
  </joint>
  <joint name="wrist" type="revolute">
    <parent link="quill"/><child link="paddle"/><origin xyz="0 0 -0.2"/><axis xyz="0 0 1"/>
    <limit lower="-3.1" upper="3.1" effort="10" velocity="6"/>
  </joint>
</robot>
