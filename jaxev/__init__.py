"""Bayesian evidence in JAX: do my datasets agree, and which model do they prefer?"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


# Names load on first use: `jaxev --help` must not wait for JAX, and importing BlackJAX starts JAX's backend.
_HOMES = {
    "CheckpointError": "errors",
    "InputError": "errors",
    "ReweightingError": "errors",
    "JaxevWarning": "errors",
    "Model": "model.model",
    "Periodic": "model.periodic",
    "numpy_likelihood": "model.external",
    "Laplace": "report.laplace",
    "laplace": "approximation",
    "load": "report.storage",
    "Evidence": "report.evidence",
    "evidence": "evidences",
    "Consistency": "report.consistency",
    "Comparison": "report.comparison",
    "compare": "comparison",
    "fresh_state": "differentiable",
    "gradient": "gradients",
    "Gradient": "gradients",
    "log_r": "differentiable",
    "log_z": "differentiable",
    "Ratio": "report.ratio",
    "consistency": "consistency",
    "Benchmark": "report.benchmark",
    "benchmark": "benchmark.race",
    "Kernel": "tempering.kernels",
}
__all__ = sorted(_HOMES)


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "cosmology":
            return importlib.import_module("jaxev.cosmology")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxev' has no attribute {name!r}")
        return getattr(importlib.import_module(f"jaxev.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Python binds each imported submodule to its package, which would hide the verbs of the same name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
