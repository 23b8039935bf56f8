"""Objects from manifest files."""

from vipline.sources.files.source import FileSource

__all__ = ["FileSource"]
