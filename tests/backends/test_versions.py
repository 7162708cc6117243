import pytest

from ee_control.backends.versions import known_faults


@pytest.mark.parametrize(
    ("torch_version", "words"),
    [
        ("2.0.1+cu117", "deleter and context"),
        ("2.1.0a0+git1234", "deleter and context"),
        ("2.1.0a0+32f93b1.nv23.10", "deleter and context"),
        ("2.1.2", "deleter and context"),
        ("2.2.0a0+git1234", None),
        ("2.6.0+cu124", None),
        ("2.7.0.dev20250101+cpu", "fails at import"),
        ("2.10.0", "fails at import"),
        ("2.99.0", None),
        ("3.0.0", None),
        ("built by hand", None),
    ],
)
def test_rules_read_real_version_strings(torch_version, words):
    faults = known_faults("fast_kinematics", "0.2.2", torch_version)
    assert [words in fault for fault in faults] == [True] if words else faults == []


def test_a_rule_covers_only_its_package_and_the_releases_known_to_be_bad():
    assert known_faults("fast_kinematics", "0.2.0", "2.0.1")
    assert not known_faults("fast_kinematics", "0.3.0", "2.0.1")
    assert not known_faults("pytorch_kinematics", "0.2.2", "2.0.1")
