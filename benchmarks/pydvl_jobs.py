"""pyDVL's side of benchmarks.blame. It runs in a separate environment, since pyDVL needs numpy 1.

python benchmarks/pydvl_jobs.py JOB INPUT.npz OUTPUT.npz
"""

import sys
import time
import warnings

import numpy as np
from pydvl import valuation as dvl
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

job, input_path, output_path = sys.argv[1:]
warnings.simplefilter("ignore")
arrays = np.load(input_path)
train, validation = dvl.Dataset(arrays["x"], arrays["y"]), dvl.Dataset(arrays["queries"], arrays["answers"])
utility = dvl.ModelUtility(LogisticRegression(), dvl.SupervisedScorer("neg_log_loss", validation, default=np.log(0.5)))
if job == "knn-shapley":
    method = dvl.KNNShapleyValuation(KNeighborsClassifier(10), validation, progress=False)
elif job == "leave-one-out":
    method = dvl.LOOValuation(utility)
else:
    method = dvl.ShapleyValuation(utility, dvl.PermutationSampler(seed=0), dvl.MinUpdates(20))
start_time = time.process_time()
result = method.fit(train).result
seconds = time.process_time() - start_time
with open("/proc/self/status") as status:  # noqa: PTH123
    peak_megabytes = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
np.savez(output_path, values=result.values[result.indices.argsort()], seconds=seconds, megabytes=peak_megabytes)
