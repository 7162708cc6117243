"""The axes along which a torque law's gains and forces are given."""

from __future__ import annotations

from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose
from ee_control.program.arrays import Array, Arrays, joined, pieces


class ComplianceAxes:
    """The base's, or those of the tool as it is measured. Arrays are 3-vectors end to end."""

    def __init__(self, xp: Arrays, tool: Pose, are_tools: bool) -> None:
        self._xp, self._tool_in_base = xp, None
        if are_tools:
            self._tool_in_base = rotations.to_matrix(xp, rotations.normalize(xp, tool.quaternion))

    def from_base(self, vectors: Array) -> Array:
        return self._turned(vectors, to_base=False)

    def to_base(self, vectors: Array) -> Array:
        return self._turned(vectors, to_base=True)

    def jacobian_t(self, in_base: Array) -> Array:
        """``(N, 6)``"""
        if self._tool_in_base is None:
            return in_base
        return self._xp.stack([self.from_base(screw) for screw in in_base])

    def move(self, in_base: Pose) -> Pose:
        """A translation and a turn."""
        if self._tool_in_base is None:
            return in_base
        w, axis = in_base.quaternion[:1], self.from_base(in_base.quaternion[1:])
        return Pose(self.from_base(in_base.position), self._xp.concat([w, axis]))

    def _turned(self, vectors: Array, to_base: bool) -> Array:
        xp, matrix = self._xp, self._tool_in_base
        if matrix is None:
            return vectors
        matrix = matrix if to_base else xp.transpose(matrix)
        return joined(xp, [xp.dot(matrix, x, axis=1) for x in pieces(vectors, len(vectors) // 3)])
