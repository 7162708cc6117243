#!/bin/sh
# Install the peers, run the whole benchmark, and write its results, plot and docs.
# Arguments go to benchmarks/step.py: scripts/benchmark.sh --device cuda
set -eu
cd "$(dirname "$0")/.."
python=.venv/bin/python
scripts/install.sh test
peers=build/peers/$("$python" -c "import sys; print(sys.implementation.cache_tag)")

# Beside .venv, since ManiSkill pins an older pytorch-kinematics. Delete a folder to upgrade it.
install_peer() {
    folder=$peers/$1
    [ ! -d "$folder" ] || return 0
    echo "Installing $1 into $folder." >&2
    # By way of another name, so that half an install is not taken for a whole one.
    rm -rf build/next_peer
    if "$python" -m pip install --quiet --only-binary :all: --target build/next_peer "$@"; then
        mv build/next_peer "$folder"
    else
        echo "$1 did not install, so it will be listed as missing." >&2
    fi
}
mkdir -p "$peers"
# Their dependencies are in .venv already, and would bring a second torch.
install_peer pytorch-kinematics --no-deps
install_peer fast-kinematics --no-deps
install_peer mink
install_peer newton
install_peer casadi
install_peer frankik
install_peer eaik
install_peer frax

# mplib needs NumPy 1, so it has an environment of its own.
mplib=build/peers/mplib
if [ ! -d "$mplib" ]; then
    echo "Installing mplib into $mplib." >&2
    if ! { "$python" -m venv "$mplib" &&
        "$mplib/bin/python" -m pip install --quiet "numpy<2" mplib==0.2.1; }; then
        rm -rf "$mplib"
        echo "mplib did not install, so it will be listed as missing." >&2
    fi
fi

case " $* " in
*[\ =]cuda*) device=cuda ;;
*) device=cpu ;;
esac
"$python" benchmarks/step.py --full "$@" --json "benchmarks/results/step_$device.json"
"$python" benchmarks/step.py --docs
"$python" benchmarks/torque.py --device "$device" --store
