"""The release that is running."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("forerun")
    except metadata.PackageNotFoundError:
        return "(not installed)"
