import sys

import pytest
import pytorch_kinematics
import torch
from packaging.version import Version

from ee_control import Chain, Controller, EEControlError, FallbackWarning, Kinematics
from ee_control.backends.peers import fast_kinematics
from ee_control.backends.versions import installed_version, package_reasons
from tests.support import robots
from tests.support.gpu import needs_gpu
from tests.support.selection import sampled, slow
from tests.test_kinematics import REAL_CHAINS, assert_matches_pinocchio

pytestmark = sampled

# fast_kinematics' documented interface and its quirks, computed on the CPU by another package.
STAND_IN = """
import pytorch_kinematics as pk, torch

class FastKinematics:
    def __init__(self, path, rows, tip):
        with open(path) as file:
            self.chain = pk.build_serial_chain_from_urdf(file.read(), tip)
        self.rows, self.buffer = rows, torch.zeros(rows * 100)

    def forward_kinematics_pytorch(self, flat):
        tip = self.chain.forward_kinematics(flat.detach().view(self.rows, -1)).get_matrix()
        return self.share(torch.cat([tip[:, :3, 3], pk.matrix_to_quaternion(tip[:, :3, :3])], 1))

    def jacobian_mixed_frame_pytorch(self, flat):
        return self.share(self.chain.jacobian(flat.detach().view(self.rows, -1)).transpose(1, 2))

    def share(self, result):
        return self.buffer[: result.numel()].copy_(result.reshape(-1))
"""


@pytest.fixture
def install_stand_in(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "fast_kinematics.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    def forget():
        fast_kinematics._trial_problem.cache_clear()
        fast_kinematics._model.cache_clear()
        sys.modules.pop("fast_kinematics", None)

    real = sys.modules.get("fast_kinematics")
    monkeypatch.setattr(fast_kinematics, "_DEVICE", "cpu")
    monkeypatch.setattr(fast_kinematics, "package_reasons", lambda package: [])
    forget()
    yield install
    forget()
    if real is not None:
        sys.modules["fast_kinematics"] = real


def assert_steps_like_torch(controller, device):
    reference = Controller(robots.panda(), "torch", device)
    for rows in (0, 1, 300):
        q, delta = robots.near_rest(rows).to(device), robots.full_size_deltas(rows).to(device)
        assert torch.allclose(controller.step(q, delta), reference.step(q, delta), atol=2e-4)
    delta.requires_grad_()
    gradients = [
        torch.autograd.grad(c.step(q, delta).sum(), delta)[0] for c in (controller, reference)
    ]
    assert (gradients[0] - gradients[1]).abs().median() < 1e-3


def assert_right_or_refused(path, chain, device):
    """Releases before 0.7.5, and ManiSkill's fork of them, cannot slide a joint in a batch."""
    too_old = Version(installed_version("pytorch-kinematics") or "0") < Version("0.7.5")
    if too_old and any(segment.prismatic for segment in chain._segments):
        with pytest.raises(EEControlError, match="raised RuntimeError"):
            Kinematics(chain, "pytorch_kinematics", device)
    else:
        assert_matches_pinocchio(path, chain, "pytorch_kinematics", device, torch.float32, 2e-5)


@pytest.mark.parametrize("name", REAL_CHAINS)
def test_pytorch_kinematics_is_right_with_mimic_joints_and_any_base(name, device):
    locate, file, base, tip = REAL_CHAINS[name]
    chain = Chain.from_urdf(locate(file), tip, base)
    assert_right_or_refused(locate(file), chain, device)


@pytest.mark.parametrize("seed", range(4))
def test_pytorch_kinematics_on_random_trees(tmp_path, seed):
    path = tmp_path / "tree.urdf"
    path.write_text(robots.random_tree_urdf(seed))
    chain = Chain.from_urdf(path, tip="l8", base="l5")
    assert_right_or_refused(path, chain, "cpu")


def test_pytorch_kinematics_steps(panda, device):
    with torch.inference_mode():
        controller = Controller(panda, "pytorch_kinematics", device)
    assert_steps_like_torch(controller, device)


def test_a_backend_that_returns_zeros_or_raises_is_refused(panda, monkeypatch):
    real = pytorch_kinematics.SerialChain.jacobian

    def zeros(*arguments, **options):
        jacobian, pose = real(*arguments, **options)
        return 0 * jacobian, pose

    for broken, words in ((zeros, "differ from the reference"), (lambda: 0, "raised TypeError")):
        monkeypatch.setattr(pytorch_kinematics.SerialChain, "jacobian", broken)
        for kind in (Kinematics, Controller):
            with pytest.raises(EEControlError, match=words):
                kind(panda, "pytorch_kinematics")


@pytest.mark.parametrize("name", ["pytorch_kinematics", "fast_kinematics"])
def test_a_missing_package_and_a_wrong_dtype_are_reasons(panda, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(EEControlError, match=f"pip install {name}.*float32 only"):
        Controller(panda, name, dtype=torch.float64)


@slow
def test_auto_falls_from_fused_to_fast_kinematics(panda, install_stand_in, monkeypatch):
    install_stand_in(STAND_IN)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(FallbackWarning, match="slower 'fast_kinematics'"):
        controller = Controller(panda)
    assert_steps_like_torch(controller, "cpu")


@slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "the process died: Killed"),
        ("raise ImportError('undefined symbol')", "undefined symbol"),
    ],
    ids=["dies", "raises"],
)
def test_a_native_library_is_tried_in_a_subprocess(
    panda, install_stand_in, monkeypatch, source, words
):
    install_stand_in(source)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(FallbackWarning, match=f"trial in a subprocess.*{words}"):
        assert Controller(panda).backend == "torch"
    assert "fast_kinematics" not in sys.modules


@needs_gpu
@pytest.mark.skipif(
    bool(package_reasons("fast_kinematics")), reason="needs a usable fast_kinematics"
)
def test_the_real_fast_kinematics_on_any_stream(panda):
    assert_matches_pinocchio(
        robots.PANDA_URDF, panda, "fast_kinematics", "cuda", torch.float32, 2e-5
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_steps_like_torch(Controller(panda, "fast_kinematics", "cuda"), "cuda")
