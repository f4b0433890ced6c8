"""The stored compute capacity for which all shards of a study resolve their `auto` settings."""

from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from robustseg.config.inputs import ComputeCapacity
from robustseg.formats.atomic import LOCK_FILE, atomic_write
from robustseg.formats.metadata import write_versioned_json


class HardwareProfile(BaseModel, frozen=True):
    """The schema of `NAME.hardware.json`."""

    nominal_flops: PositiveFloat  # Of one device.
    device_memory: NonNegativeInt  # In bytes.
    process_count: PositiveInt

    def to_capacity(self) -> ComputeCapacity:
        """Return this profile as the input of config resolution."""
        return ComputeCapacity(
            flops=self.nominal_flops,
            device_memory=self.device_memory,
            process_count=self.process_count,
        )

    def write_unless_exists(self, path: Path) -> None:
        """Write the profile to `path` under a lock, so that only the first of concurrent shards writes it."""
        with FileLock(path.with_name(LOCK_FILE)):
            if not path.exists():
                with atomic_write(path, durable=True) as temp_path:
                    write_versioned_json(self, temp_path)
