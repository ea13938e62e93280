"""Checks access to S3, and reads and tidies it. botocore finds the credentials and the endpoint as it usually does."""

import asyncio
import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

from megatrain.errors import InputError

SCHEMES = ("s3", "s3a")

_ATTEMPTS = 20  # which wait for an outage of about two minutes
_CONNECTIONS = 64
_checked: set[str] = set()  # the starts of the names that need no further check


def options() -> dict[str, Any]:
    patient = {"mode": "standard", "total_max_attempts": _ATTEMPTS}  # botocore would rewrite `max_attempts` in place
    retries = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"retries": patient}
    config = {"max_pool_connections": _CONNECTIONS, **retries}
    return {"use_listings_cache": False, "default_block_size": 2**23, "config_kwargs": config}


def check_access(url: str) -> None:
    """Raise unless the URL can be used. It retries less than later requests do, so that a mistake shows at once."""
    import fsspec

    bucket, _, key = url.partition("://")[2].partition("/")
    if f"{bucket}/{key}".startswith(tuple(_checked)):
        return
    impatient = {"retries": {"mode": "standard", "max_attempts": 2}}
    try:
        system = fsspec.filesystem("s3", config_kwargs=impatient)
        allowed = _allowed_prefix(system, bucket, key)
    except FileNotFoundError:
        raise InputError(f"{url} is in no bucket that exists; create {bucket}, or check AWS_ENDPOINT_URL") from None
    except Exception as error:  # botocore's own kinds, too
        cause = type(error.__cause__ or error).__name__  # its text may quote the key's id
        if isinstance(error, PermissionError) or "Credential" in cause:
            raise InputError(
                f"{url} refuses this job's credentials ({cause}); check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE, and that they may list it. For a public bucket, set FSSPEC_S3_ANON=true"
            ) from None
        raise InputError(
            f"{url} can't be reached ({cause}); check its name, AWS_ENDPOINT_URL and the network"
        ) from None
    _checked.add(f"{bucket}/{allowed}")


def _allowed_prefix(system: Any, bucket: str, key: str) -> str:
    """Return how much of a name can be listed or read, or raise. A key may be confined to a folder, or to reading."""
    for prefix in ("", key, f"{key.rstrip('/')}/"):
        with suppress(PermissionError):
            system.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
            return prefix
    if not key:
        raise PermissionError
    with suppress(FileNotFoundError):
        system.call_s3("head_object", Bucket=bucket, Key=key)
    return key


def serves(system: Any) -> bool:
    return hasattr(system, "call_s3")


def read_ranges(system: Any, ranges: Sequence[tuple[str, str, int, int]]) -> list[bytes | None]:
    """Read the ranges at once. Each has a name, an ETag, a start and a stop; it gives None if that object is gone."""
    from fsspec.asyn import sync

    retrying = import_module("s3fs.core")._error_wrapper  # for a body that is cut short

    async def fetch(name: str, tag: str, start: int, stop: int) -> bytes | None:
        bucket, key, _ = system.split_path(name)
        span = f"bytes={start}-{stop - 1}"
        answer = await system._call_s3("get_object", Bucket=bucket, Key=key, Range=span, IfMatch=tag)
        try:  # some servers ignore the condition
            return await answer["Body"].read() if answer.get("ETag", tag).strip('"') == tag.strip('"') else None
        finally:
            answer["Body"].close()

    async def read(room: asyncio.Semaphore, *wanted: Any) -> bytes | None:
        try:
            async with room:
                return await retrying(fetch, args=wanted, retries=system.retries)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno == errno.EINVAL:  # the condition or range has failed
                return None
            raise

    async def read_all() -> list[bytes | None]:
        room = asyncio.Semaphore(_CONNECTIONS)
        return await asyncio.gather(*(read(room, *each) for each in ranges))

    return sync(system.loop, read_all)


def abort_uploads(system: Any, folder: str, names: list[str]) -> None:
    """Remove the parts of unfinished uploads to these `names` in a folder. They are billed, though never listed."""
    if not serves(system):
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
