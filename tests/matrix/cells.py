"""The environments of the compatibility matrix. ``noxfile.py`` builds and runs them."""

from typing import NamedTuple


class Cell(NamedTuple):
    name: str
    python: str
    torch: str
    numpy: str
    gymnasium: str
    maniskill: str
    also: tuple = ()
    """More packages."""
    overrides: tuple = ()
    """Packages to put in place of what ManiSkill pins."""
    pytest_arguments: tuple = ()

    @property
    def pins(self):
        """Version prefixes by package."""
        names = ("torch", "numpy", "gymnasium", "mani-skill")
        return dict(zip(names, (self.torch, self.numpy, self.gymnasium, self.maniskill)))

    @property
    def needs_vulkan(self):
        """Before 3.0.0b22, ManiSkill always starts a renderer."""
        return "b" in self.maniskill and int(self.maniskill.split("b")[1]) < 22


# It declares neither, and later setuptools lacks pkg_resources.
_OLD_SAPIEN = ("sapien==3.0.0b1", "six", "setuptools<82")

DEFAULT = Cell("default", "3.11", "2.13", "2", "1", "3.0.1")
"""What ``scripts/test.sh`` installs."""

FULL = (
    Cell(
        "oldest",
        "3.9",
        "2.0.1",
        "1",
        "0.29",
        "3.0.0b5",
        (*_OLD_SAPIEN, "pytorch-kinematics==0.7.6"),
    ),
    Cell("torch2.1", "3.10", "2.1.2", "1", "0.29", "3.0.0b9", _OLD_SAPIEN),
    Cell("torch2.3", "3.10", "2.3.1", "1", "0.29", "3.0.0b20", _OLD_SAPIEN),
    Cell("torch2.6", "3.11", "2.6.0", "2", "0.29", "3.0.0b22"),
    Cell("old-torch-new-maniskill", "3.9", "2.0.1", "1", "1", "3.0.1"),
    DEFAULT,
    Cell(
        "newest",
        "3.12",
        "2.16",
        "2",
        "1",
        "3.0.1",
        ("fast-kinematics",),
        ("pytorch-kinematics==0.10.0",),
    ),
)

_MODES_AND_FRAMES = (
    *("tests/maniskill/test_contract.py", "tests/maniskill/test_paths.py", "--every-case", "-k"),
    "(every_mode and fused) or (every_frame and one) or older_solvers",
)
OTHER_RELEASES = tuple(
    Cell(
        f"b{beta}",
        "3.10",
        "2.1.2",
        "1",
        "0.29",
        f"3.0.0b{beta}",
        _OLD_SAPIEN,
        (),
        _MODES_AND_FRAMES,
    )
    for beta in (7, 8, 10, 12, 13, 14, 15, 16, 17, 18, 19, 21)
)
"""Every published ManiSkill from 3.0.0b5 on that no full cell has."""

CELLS = FULL + OTHER_RELEASES
