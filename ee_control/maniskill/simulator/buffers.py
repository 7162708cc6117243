"""Run a kernel on joints and poses where the simulator keeps them, in order with its stream."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Callable, Optional

import torch
from sapien import physx
from torch import Tensor

from ee_control.backends.base import Compiled, JointBuffers, Kernel, Outputs
from ee_control.backends.fused.cuda import stream_reader
from ee_control.backends.runtime import PLAIN_TYPES, check_not_freed, in_memory, outside_transforms
from ee_control.errors import BackendError, InputError
from ee_control.maniskill import release
from ee_control.program.fields import Numbers
from ee_control.program.storage import lies_in_memory, rows_lie_in_memory

# SAPIEN has no getter for it, and its objects take no new attributes.
_chosen_handles: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def note_stream(stock: Any, px: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``PhysxGpuSystem.gpu_set_cuda_stream``."""
    result = stock(px, *args, **kwargs)
    note_handle(px, args[0] if args else kwargs["stream"])
    return result


def note_handle(px: Any, handle: int) -> None:
    _chosen_handles[px] = int(handle)


def with_handle(handle: int, device: torch.device) -> torch.cuda.Stream:
    if handle:
        return torch.cuda.ExternalStream(handle, device)
    return torch.cuda.default_stream(device)


def _handle_of(px: Any) -> int:
    return _chosen_handles.get(px, 0) if _chosen_handles else 0


@contextmanager
def in_order(px: Any, device: torch.device) -> Iterator[None]:
    """The block's work on torch's current stream comes after what SAPIEN has fetched, and before
    whatever it applies next. The host does not wait."""
    handle = _handle_of(px) if device.type == "cuda" else None
    if handle is None or (ours := torch.cuda.current_stream(device)).cuda_stream == handle:
        yield
    elif torch.cuda.is_current_stream_capturing():
        yield  # A graph cannot wait for outside work. It is ordered by the stream that replays it.
    else:
        theirs = with_handle(handle, device)
        ours.wait_stream(theirs)
        try:
            yield
        finally:
            theirs.wait_stream(ours)


def in_order_for(robot: Any) -> AbstractContextManager[None]:
    return in_order(robot.scene.px, robot.device)


def ordered(kernel: Kernel, px: Any, device: torch.device) -> Kernel:
    """``kernel``, run ``in_order``. On SAPIEN's own stream that costs one comparison."""
    if device.type != "cuda":
        return kernel
    current_handle, index = stream_reader(), device.index

    def in_stream_order(*inputs: torch.Tensor) -> Any:
        if current_handle(index) == _handle_of(px):
            return kernel(*inputs)
        with in_order(px, device):
            return kernel(*inputs)

    return in_stream_order


DTYPE = torch.float32  # ManiSkill's only one.
_ITEM_BYTES = 4
_Bind = Callable[[Tensor, Tensor, Optional[Tensor]], Kernel]


def connect(
    compiled: Compiled,
    uniforms: Numbers,
    robot: Any,
    joints: Sequence[str],
    driven: int,
    per_env: Sequence[Tensor],
) -> Kernel:
    """A kernel that reads its first input from ``joints``. It sets the drive targets of the first
    ``driven`` of them, which are none or as many as its first output has.

    ``per_env`` has those fields' ``(num_envs, ...)`` tensors, which must be ``is_readable``. Each
    call reads their memory, so writing into one takes effect without a copy from a GPU.
    """
    active = [joint.name for joint in robot.active_joints]
    columns = tuple(active.index(name) for name in joints)

    def bind(rows: Tensor, positions: Tensor, targets: Tensor | None) -> Kernel:
        in_place = tuple(x.detach() for x in per_env)
        return compiled(uniforms, JointBuffers(rows, positions, targets, columns, in_place))

    if release.is_gpu_sim(robot.scene):
        return _on_gpu_buffers(bind, robot, driven > 0)
    with outside_transforms():
        return _through_copies(bind, robot._objs[0], columns[:driven])


def address_of(buffer: Any) -> int:
    """Of one of SAPIEN's GPU buffers. Making a tensor to ask takes longer than a step."""
    try:
        address: int = buffer.ptr
    except AttributeError:
        address = buffer.torch().data_ptr()
    return address


def _on_gpu_buffers(bind: _Bind, robot: Any, drives: bool) -> Kernel:
    """Each ``gpu_init`` frees the buffers and makes new ones, so each call looks where they are."""
    px = robot.scene.px
    kernel: Kernel
    bound_to: tuple[int, int] | None = None
    bound_rows = None

    def connected(*inputs: Tensor) -> Outputs:
        nonlocal kernel, bound_to, bound_rows
        qpos, target_qpos = px.cuda_articulation_qpos, px.cuda_articulation_target_qpos
        addresses = address_of(qpos), address_of(target_qpos)
        if addresses != bound_to or robot._data_index is not bound_rows:
            with outside_transforms():
                positions, targets = qpos.torch(), target_qpos.torch()
                if not positions.stride() == targets.stride() == (positions.stride(0), 1):
                    raise BackendError("This simulator's joint buffers have an unknown layout.")
                rows = robot._data_index.to(torch.int64, copy=True)
                kernel = bind(rows, positions, targets if drives else None)
            bound_to, bound_rows = addresses, robot._data_index
        return kernel(*inputs)

    return ordered(connected, px, robot._data_index.device)


def _through_copies(bind: _Bind, robot: Any, driven_columns: tuple[int, ...]) -> Kernel:
    """One environment has no buffers, so it gets two of one row."""
    positions, targets = (torch.zeros(1, robot.dof, dtype=DTYPE, device="cpu") for _ in range(2))
    kernel = bind(torch.zeros(1, dtype=torch.int64, device="cpu"), positions, targets)
    positions_view, targets_view = positions.numpy()[0], targets.numpy()[0]
    drives = [(robot.active_joints[i].set_drive_target, i) for i in driven_columns]

    def connected(*inputs: Tensor) -> Outputs:
        positions_view[:] = robot.qpos
        outputs, values = kernel(*inputs), targets_view.tolist()
        for set_drive_target, column in drives:
            set_drive_target(values[column])
        return outputs

    return connected


def is_readable(x: Any, shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether a kernel can read ``x`` where it lies. Raises if nothing can, as it was freed."""
    if isinstance(x, Tensor):
        check_not_freed("A PerEnv, action bound or other tensor that the controller reads", x)
    if type(x) not in PLAIN_TYPES or x.is_nested or x.is_neg():
        return False
    return (x.dtype, x.device, x.shape) == (DTYPE, device, shape) and lies_in_memory(x)


def as_rows(name: str, values: Any, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Converted as ``env.step`` would, and checked, because a kernel reads raw memory."""
    rows: Tensor = values
    if (
        not (type(rows) is Tensor and rows.dtype is DTYPE and rows.device == device)
        or rows.is_neg()
        or not rows_lie_in_memory(rows, shape[0], shape[1], _ITEM_BYTES)
    ):
        if isinstance(values, Tensor):
            values = in_memory(name, values)
        rows = torch.as_tensor(values, dtype=DTYPE, device=device).resolve_neg()
    if rows.shape != shape:
        raise InputError(f"{name} has shape {tuple(rows.shape)}, but must have shape {shape}.")
    return rows


def buffer_address(scene: Any) -> int | None:
    """Of the GPU's poses. Each ``gpu_init`` moves them, and there are none before the first."""
    if not (release.is_gpu_sim(scene) and scene._gpu_sim_initialized):
        return None
    return address_of(scene.px.cuda_rigid_body_data)


def body_poses(scene: Any) -> Tensor | None:
    """The GPU's ``(R, 13)`` rows, each of which begins with a position and a wxyz quaternion."""
    return None if buffer_address(scene) is None else scene.px.cuda_rigid_body_data.torch()


def pose_row(body: Any) -> int | None:
    """A static body has none, and cannot move once the simulation has started."""
    return None if isinstance(body, physx.PhysxRigidStaticComponent) else body.gpu_pose_index
