"""An environment that keeps the traffic of Ray and of the stores' clients on loopback."""

import os
from pathlib import Path


def confine(home):
    """`home` is an empty folder with a short path."""
    # Ray's dashboard probes cloud metadata addresses unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Otherwise the new home would lose the compiled kernels.
    os.environ.setdefault("NUMBA_CACHE_DIR", str(Path.home() / ".cache" / "numba"))
    for name in ("RAY_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN", "SILVIC_RAY_CONFIG"):
        os.environ.pop(name, None)
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="test-access-id",
        AWS_SECRET_ACCESS_KEY="test-secret-value",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        # Otherwise gcsfs asks a gRPC service about each bucket, and may probe a metadata server.
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="true",
        NO_GCE_CHECK="true",
    )
