"""The errors that vnpipe expects. Each message names the file, the cause and the fix."""


class VnpipeError(Exception):
    """A check failed, or the job could not finish."""

    exit_status = 1


class InputError(VnpipeError):
    """An option or an input is invalid."""

    exit_status = 2


class NoReadableClipError(InputError):
    """Every clip of a job failed, so nothing was written."""

    exit_status = 1


class NotAStoreError(InputError):
    """A path holds something that vnpipe did not write."""


class DamagedStoreError(VnpipeError):
    """A file of a store is missing, or fails its checksum or digest."""


class DamagedCatalogError(DamagedStoreError):
    """The catalog or the annotations of a store are damaged. `key` names the file."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class ClipError(VnpipeError):
    """One clip cannot be read. The message is saved in the store, so it has no absolute path."""


class WorkerLostError(ClipError):
    """The work on one clip timed out, hung, or crashed its worker."""


class FeatureError(VnpipeError):
    """One feature of one clip cannot be computed. The clip's other features are unaffected."""
