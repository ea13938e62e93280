"""manifest.json: what a checkpoint holds, and where each piece of each tensor lies."""

import errno
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from megatrain.config.migration import migrated
from megatrain.errors import InputError
from megatrain.storage.paths import cause_of
from megatrain.utils.files import check_format_version, json_digest, write_atomically

FORMAT_VERSION = 4
MANIFEST = "manifest.json"


class DamagedCheckpoint(InputError):
    """A file of a checkpoint is missing, cut or changed."""


def unreadable(path: Path, error: OSError) -> InputError:
    """Return the error for a failed read. A bad disk is damage; a lack of permission or of descriptors is not."""
    if error.errno in (errno.EIO, errno.EBADMSG, errno.ENOTDIR, errno.EISDIR):
        return DamagedCheckpoint(f"{path} can't be read ({cause_of(error)})")
    return InputError(f"{path}: {cause_of(error)}; check the folder")


@dataclass(frozen=True)
class Manifest:
    run: dict[str, Any]  # the run's identity: settings, versions, and the fingerprints of its data and tokenizer
    state: dict[str, Any]  # progress, data cursors, optimizer counters and callbacks
    scores: dict[str, float] | None  # of a best checkpoint
    tensors: dict[str, dict[str, Any]]  # name: shape, dtype, and pieces of file, start and stop
    aliases: dict[str, str]  # the other names of tied tensors
    files: dict[str, dict[str, Any]]  # name: bytes and sha256

    @property
    def iteration(self) -> int:
        return self.state["progress"]["iteration"]

    def write(self, folder: Path) -> None:
        # The checksum is of what a reader will parse, where keys are text and tuples are lists.
        body = json.loads(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}))
        write_atomically(folder / MANIFEST, json.dumps({**body, "sha256": json_digest(body)}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            body = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path} is missing") from None
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, RecursionError):
            raise DamagedCheckpoint(f"{path} is cut or is not JSON") from None
        version = body.get("format_version") if isinstance(body, dict) else None
        check_format_version(path, version if isinstance(version, int) else 0, FORMAT_VERSION)
        if version is None or body.pop("sha256", None) != json_digest(body):
            raise DamagedCheckpoint(f"{path} does not match its checksum")
        body["run"] = migrated(body["run"])
        body["state"]["data"] = _plain_data_schedule(body["run"]) | body["state"]["data"]
        return cls(**{name: body[name] for name in cls.__dataclass_fields__})


def _plain_data_schedule(run: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults for a data state that has only cursors: one batch size, one blend and no skipped ranges."""
    shares = [source["share"] for source in run["data"]]
    size = run["settings"].get("global_batch_size")
    segment = {"after": 0, "global_batch_size": size, "shares": shares, "blended_from": [0] * len(shares)}
    return {"legs": [segment], "skipped_ranges": []}
