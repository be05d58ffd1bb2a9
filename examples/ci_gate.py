"""A job for CI, which fails with status 3 if the worst case is under a limit: python ci_gate.py 0.4"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from digits_net import X_TEST, Y_TEST

np.savez("held_out.npz", x_test=X_TEST, y_test=Y_TEST)
model = f"{Path(__file__).with_name('digits_net.py')}:trained"
flags = ["--model", model, "--data", "held_out.npz", "--eps", "0.05", "--attack", "adaptive"]
gate = ["--fail-under", sys.argv[1] if sys.argv[1:] else "0.4", "--json"]

done = subprocess.run([sys.executable, "-m", "rsbench", "attack", *flags, *gate], stdout=subprocess.PIPE, check=False)
if done.stdout:
    print(f"Robust accuracy: {json.loads(done.stdout)['robust_accuracy']:.1%}")
sys.exit(done.returncode)
