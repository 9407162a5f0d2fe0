"""How the cost of an evidence grows from 20 to 2000 parameters: a unit normal prior and a likelihood of width 0.5."""

import numpy as np

import jaxev
from jaxev._benchmark.awkward import isotropic

SIZES = (20, 200, 2000)

if __name__ == "__main__":
    problems = {str(size): isotropic(size, 0.5) for size in SIZES}
    models, truths = ({name: getattr(p, field) for name, p in problems.items()} for field in ("model", "truth"))
    result = jaxev.benchmark(models, ["jaxev"], truth=truths, seeds=2, count=False, timeout=3600)
    print(result)
    exponents = np.diff(np.log([row.warm_seconds for row in result.rows])) / np.diff(np.log(SIZES))
    print("Exponents of the warm time between these sizes:", np.round(exponents, 2))
