"""Read the masses and effort limits of the file that a chain came from."""

from __future__ import annotations

from ee_control.robot.chain import Chain, cut_chain, source_tree
from ee_control.robot.tree import Masses, read_file
from ee_control.robot.urdf import max_efforts, parse_xml


def read_masses(chain: Chain) -> Masses:
    tree = source_tree(chain, "inertias")
    if cut_chain(tree, chain.tips, chain.base)._branches != chain._branches:
        raise tree.error("The file has changed since the chain was read. Read it again.")
    return tree.read_masses(tree)


def urdf_max_efforts(path: str) -> dict[str, float]:
    """In N·m or N, for the joints that state one."""
    return max_efforts(parse_xml(*read_file(path, "URDF")))
