"""What is particular to S3. Its library finds the credentials and the endpoint in the usual variables and files."""

import os
from fnmatch import fnmatchcase
from typing import Any

from megatrain.errors import InputError

SCHEMES = ("s3", "s3a")

_ATTEMPTS = 20  # which wait for an outage of about two minutes
_checked: set[str] = set()


def options() -> dict[str, Any]:
    retries = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"retries": {"mode": "standard", "max_attempts": _ATTEMPTS}}
    config = {"max_pool_connections": 64, **retries}
    return {"use_listings_cache": False, "default_block_size": 2**23, "config_kwargs": config}


def check_access(url: str) -> None:
    """Raise at once, without the patience of later requests, unless the bucket can be listed. It asks once for each."""
    import fsspec

    bucket, _, key = url.partition("://")[2].partition("/")
    if bucket in _checked:
        return
    impatient = {"retries": {"mode": "standard", "max_attempts": 2}}
    try:
        system = fsspec.filesystem("s3", config_kwargs=impatient)
        system.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
    except FileNotFoundError:
        raise InputError(f"{url} is in no bucket that exists; create {bucket}, or check AWS_ENDPOINT_URL") from None
    except Exception as error:  # botocore's own kinds, too
        cause = type(error.__cause__ or error).__name__  # its text may quote the key's id
        if isinstance(error, PermissionError) or "Credential" in cause:
            raise InputError(
                f"{url} refuses this job's credentials ({cause}); check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE. For a public bucket, set FSSPEC_S3_ANON=true"
            ) from None
        raise InputError(
            f"{url} can't be reached ({cause}); check its name, AWS_ENDPOINT_URL and the network"
        ) from None
    _checked.add(bucket)


def abort_uploads(system: Any, folder: str, names: list[str]) -> None:
    """Remove the parts of unfinished uploads to these `names` in a folder. They are billed, though never listed."""
    if not hasattr(system, "abort_mpu"):
        return
    bucket, _, key = folder.partition("/")
    asked = {"Bucket": bucket, "Prefix": f"{key}/" if key else ""}
    while True:
        answer = system.call_s3("list_multipart_uploads", **asked)
        for upload in answer.get("Uploads", []):
            if any(fnmatchcase(upload["Key"].removeprefix(asked["Prefix"]).partition("/")[0], name) for name in names):
                system.abort_mpu(bucket, upload["Key"], upload["UploadId"])
        if not answer.get("IsTruncated"):
            return
        asked |= {"KeyMarker": answer["NextKeyMarker"], "UploadIdMarker": answer["NextUploadIdMarker"]}
