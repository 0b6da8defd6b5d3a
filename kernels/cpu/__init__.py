"""The compiled CPU back end. `backend` is its front; importing anything here imports numba."""
