"""Settings for every test, doctest and child process."""

import gc
import importlib.metadata
import os
import signal

import pytest

from jaxlog_tracking.backends.registry import CI_VARIABLES

# Without these, wandb and MLflow contact their hosted services. Nothing listens on port 9.
os.environ.update(
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    # S3 clients would look for credentials at a metadata address, and use the real service.
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="made-up",
    AWS_SECRET_ACCESS_KEY="made-up",
    AWS_DEFAULT_REGION="us-east-1",
    JAX_NUM_CPU_DEVICES="8",
    KERAS_BACKEND="jax",
    # Parallel test processes have to share a GPU.
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
)
# The tests spend most of their time compiling programs that run once. XLA's own rewrites stay on.
# `make test-numerics` sets the variable to nothing, and so gets XLA's defaults.
XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later versions have only the slower emitters.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
for name in ("CI", "JAXLOG_BACKEND", "JAXLOG_DIR", "WANDB_API_KEY", "WANDB_MODE", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
for name in CI_VARIABLES:
    os.environ.pop(name, None)

# A background job ignores Ctrl-C, and so would the child processes to which tests send it.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# A script, which the search for doctests must not import.
collect_ignore = ["integrations/hosts/process.py"]


def pytest_collection_finish():
    """The libraries that tests import hold a million objects, which each full collection would go through."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def freeze_what_a_test_file_leaves():
    """JAX's caches grow with each test, and would make later collections and searches for leaks ever slower."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Default run folders land in the test's own folder, not in the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / ".keras"))
