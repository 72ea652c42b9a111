"""What the tools share that fit a cost model."""

from collections.abc import Callable

import numpy as np


def gauss_newton(residuals: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
    """In short steps, since the models are not smooth."""
    logs = start.copy()
    for _ in range(40):
        now = residuals(logs)
        slopes = np.stack([(residuals(logs + nudge) - now) / 1e-4 for nudge in 1e-4 * np.eye(len(logs))], axis=1)
        logs -= 0.6 * np.clip(np.linalg.lstsq(slopes, now, rcond=None)[0], -0.2, 0.2)
    return logs
