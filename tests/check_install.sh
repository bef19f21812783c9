#!/usr/bin/env bash
# Installs poprep outside the checkout, from a built wheel and from a git URL, and trains with each launcher.
# It also checks a user's script with mypy, which then sees only what the wheel ships.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
"${PYTHON:-python3}" -m venv venv
export PATH=$work/venv/bin:$PATH
cp "$checkout/examples/train_digits.py" "$checkout/tests/user_script.py" .

train() {
    python -c 'import poprep, sys; assert poprep.__file__.startswith(sys.prefix), poprep.__file__'
    mpirun -n 2 python train_digits.py --epochs 3 | tail -n 2
    poprun --num-instances 2 --num-replicas 8 python train_digits.py --epochs 3 | tail -n 2
}

pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
pip install --quiet --no-compile "$(echo dist/poprep-*.whl)[examples]" mypy
mypy --strict user_script.py
python user_script.py
train | tee results
pip uninstall --quiet --yes poprep
pip install --quiet "git+file://$checkout"
train | tee -a results
[ "$(grep digest results | awk '{print $NF}' | uniq -c | awk '{print $1}')" = 4 ]
echo "The wheel and the git URL train the same weights under mpirun and poprun."
