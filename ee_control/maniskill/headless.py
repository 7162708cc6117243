"""Run state-only environments on a machine with no Vulkan driver."""

from __future__ import annotations

import sys
from typing import Any

import sapien


class _Inert:
    """Accepts any argument, attribute or setter that a task gives a material or a texture."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("set_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"A material has no {name!r} here, as there is no Vulkan driver.")


def uses_inert_classes() -> bool:
    return issubclass(sapien.render.RenderMaterial, _Inert)


def allow_missing_vulkan() -> bool:
    """Let environments made with ``render_backend="none"`` start without a Vulkan driver.

    ManiSkill's tasks create materials even when nothing renders, and SAPIEN needs Vulkan for
    that. Where there is no driver, this replaces its material and texture classes by inert ones
    for the rest of the process. Where there is one, it does nothing. ManiSkill before 3.0.0b22
    cannot run without a driver even so.

    Returns:
        Whether the inert classes are in use.
    """
    try:
        sapien.render.RenderMaterial()
        return uses_inert_classes()
    except RuntimeError:
        pass
    for name in ("RenderMaterial", "RenderTexture2D"):
        real, inert = getattr(sapien.render, name), type(name, (_Inert,), {})
        # Modules that imported the class by name, users' tasks included, each hold their own.
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(name) is real:
                setattr(module, name, inert)
    return True
